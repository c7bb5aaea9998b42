"""Finds the lines of a module's `forward` that the replay of an HPU graph would skip.

What counts as a change or a draw is decided in `_core/graphs/`, as it is in a run with graphs.
"""

import random
from collections import defaultdict
from collections.abc import Callable, Container, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn
from torchmetrics import Metric

from lightning_hpu._core.graphs import replay_safety
from lightning_hpu._core.graphs.host_draws import HostGenerators
from lightning_hpu._core.modules import is_lightning_module
from lightning_hpu.diagnostics.source_lines import Locator, Origin, definition

_RANDOM_FUNCTIONS = {*random.__all__, *np.random.__all__}
_MOST_CONSTANTS = 4
_WRAPPERS = (
    *("torch.nn.parallel.", "torch._dynamo.", "torch.distributed.algorithms.", "deepspeed.runtime.engine"),
    *("lightning.fabric.wrappers", "lightning_fabric.wrappers", "lightning_hpu."),
)


@dataclass
class _Call:
    module: nn.Module
    attributes: dict[str, Hashable]
    draws: list[object]


class GraphBreaks:
    """`before` and `after` go around every module's call. `report(origin, reason)` gets what they notice."""

    def __init__(self, locator: Locator, report: Callable[[Origin | None, str], None]) -> None:
        self._locator, self._report = locator, report
        self._calls: list[_Call] = []
        self._generators = HostGenerators()
        self._constants: defaultdict[tuple[int, Any], set[float]] = defaultdict(set)

    def note_host_draw(self) -> None:
        if self._calls:
            self._report(self._locator.caller(), _draws(self._calls[-1].module))

    def before(self, module: nn.Module) -> None:
        if not _is_wrapper(module):
            self._calls.append(_Call(module, _attributes(module), self._generators.states()))

    def after(self, module: nn.Module, arguments: dict[Any, Any]) -> None:
        if _is_wrapper(module):
            return
        while self._calls and self._calls[-1].module is not module:  # an exception skipped their `after`
            self._calls.pop()
        if not self._calls:
            return
        call, kind = self._calls.pop(), type(module).__name__
        for name in sorted(name for name, _ in _attributes(module).items() - call.attributes.items()):
            reason = f"{kind} changes `self.{name}` when it is called; a replay would leave it as it is."
            self._report(self._origin(module, {name}), reason)
        if (draws := self._generators.states()) != call.draws:
            self._report(self._origin(module, _RANDOM_FUNCTIONS), _draws(module))
            for outer in self._calls:
                outer.draws = draws
        is_outermost = all(is_lightning_module(outer.module) for outer in self._calls)
        if is_outermost and not isinstance(module, Metric) and next(module.parameters(), None) is not None:
            self._note_constants(module, arguments)

    def _note_constants(self, module: nn.Module, arguments: dict[Any, Any]) -> None:
        for name, value in arguments.items():
            if isinstance(value, int | float):
                seen = self._constants[id(module), name]
                seen.add(value)
                if len(seen) > _MOST_CONSTANTS:
                    reason = (
                        f"{type(module).__name__} keeps getting a new Python number as argument {name}; each would"
                        " need a graph of its own. Pass a tensor."
                    )
                    self._report(self._locator.caller(), reason)

    def _origin(self, module: nn.Module, names: Container[str]) -> Origin | None:
        forward = type(module).forward
        return Origin(definition(forward, names)) if self._locator.owns(forward) else self._locator.caller()


def _is_wrapper(module: nn.Module) -> bool:
    """Whether DDP, Fabric, `torch.compile` or we have put it around the user's model. No graph holds such a module."""
    return type(module).__module__.startswith(_WRAPPERS)


def _draws(module: nn.Module) -> str:
    return f"{type(module).__name__} draws random numbers on the host; a replay would reuse the first ones."


def _attributes(module: nn.Module) -> dict[str, Hashable]:
    """Summarise the module's own state, without what changes outside any graph: metrics, and Lightning's part."""
    state = {} if isinstance(module, Metric) else replay_safety.own_state(module, set())
    state.pop("forward", None)  # Lightning sends a step through a wrapper by exchanging it
    if is_lightning_module(module):
        return {name: summary for name, summary in state.items() if not name.startswith("_")}
    return state
