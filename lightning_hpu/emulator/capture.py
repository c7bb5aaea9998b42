"""A captured graph: stretches of operators, which the core records, and the collectives between them."""

import itertools
from collections.abc import Callable
from typing import Any

from lightning_hpu.emulator.runtime import core

_ids = itertools.count()


class Capture:
    # The lists of the capture in progress. Not the object, whose destruction callers must be able to notice.
    _current: tuple[list[int], list[Callable[[], Any]]] = ([], [])

    def __init__(self) -> None:
        self._stretches = [next(_ids)]
        self._between: list[Callable[[], Any]] = []

    def begin(self) -> None:
        core.capture_begin(self._stretches[0])
        del self._stretches[1:], self._between[:]
        Capture._current = self._stretches, self._between

    def end(self) -> None:
        core.capture_end()
        Capture._current = [], []

    def replay(self) -> None:
        core.replay(self._stretches[0])
        for step, stretch in zip(self._between, self._stretches[1:], strict=True):
            step()
            core.replay(stretch)

    def destroy(self, destroy: Any = core.destroy_graph.default._op) -> None:  # bound early: this may run at exit
        for stretch in self._stretches:
            destroy(stretch)
        del self._stretches[1:], self._between[:]

    __del__ = destroy

    @classmethod
    def record(cls, step: Callable[[], Any]) -> Any:
        """Run `step` now, and at this point of every replay of the graph that is being captured."""
        stretches, between = cls._current
        core.capture_end()
        between.append(step)
        stretches.append(next(_ids))
        try:
            return step()
        finally:
            core.capture_begin(stretches[-1])
