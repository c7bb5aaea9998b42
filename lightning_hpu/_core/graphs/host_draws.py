"""Notices draws from Python's and NumPy's random generators, wherever they are kept. A replay would repeat them."""

import gc
import pickle
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any


class HostGenerators:
    """Holds all generators of the process, since Python code can reach one in more ways than we could follow."""

    def __init__(self) -> None:
        self._known: dict[int, Any] = {}
        self._add(_reachable_objects() if gc.get_freeze_count() else gc.get_objects())

    def add_new(self) -> None:
        """Find those that were made since. This takes a tenth of a second."""
        self._add(gc.get_objects())

    def states(self) -> list[object]:
        """Return the state of each generator, which any draw from it changes."""
        return list(map(_state, self._known.values()))

    @contextmanager
    def watch(self, report: Callable[[str], None]) -> Iterator[None]:
        """Call `report` at the end if anything was drawn meanwhile."""
        states, modules = self.states(), len(sys.modules)
        with _calls_of_random() as calls:
            yield
        has_imported = len(sys.modules) != modules  # a library may make a generator as it loads
        if (calls and not has_imported) or self.states() != states:
            report("draws random numbers on the host")

    def _add(self, objects: list[Any]) -> None:
        numpy = sys.modules.get("numpy.random")
        bases = (random.Random, numpy.BitGenerator, numpy.RandomState) if numpy else (random.Random,)
        kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, bases)}
        self._known |= {id(item): item for item in objects if type(item) in kinds}


def _reachable_objects() -> list[Any]:
    """Return all that `gc.get_objects` would, had `gc.freeze` not hidden them."""
    found: dict[int, Any] = {}
    new = [sys.modules, *gc.get_objects()]
    while new:
        found |= {id(item): item for item in new}
        new = [*{id(x): x for x in filter(gc.is_tracked, gc.get_referents(*new)) if id(x) not in found}.values()]
    return list(found.values())


def _state(generator: Any) -> object:
    if isinstance(generator, random.Random):
        return super(random.Random, generator).getstate()  # a subclass may refuse to tell
    return pickle.dumps(generator.get_state(legacy=False) if hasattr(generator, "get_state") else generator.state)


@contextmanager
def _calls_of_random() -> Iterator[set[str]]:
    """Collect the calls into `random.py`. They show `SystemRandom`, and any generator made afresh without a seed."""
    calls: set[str] = set()

    def note(frame: FrameType, event: str, _: Any) -> None:
        if frame.f_globals is vars(random):
            calls.add(frame.f_code.co_name)

    is_free = sys.getprofile() is None  # a running profiler could not be put back
    if is_free:
        sys.setprofile(note)
    try:
        yield calls
    finally:
        if is_free:
            sys.setprofile(None)
