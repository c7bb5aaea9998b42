"""Finds what a module's Python does in `forward` that the replay of an HPU graph would skip."""

import random
from collections import defaultdict
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torchmetrics import Metric

from lightning_hpu._core import bridge, torch_internals
from lightning_hpu._core.modules import is_lightning_module
from lightning_hpu.diagnostics.source_lines import Locator, Origin, definition

_RANDOM_FUNCTIONS = {*random.__all__, *np.random.__all__}
_MOST_CONSTANTS = 4
_IGNORED = {*torch_internals.MODULE_ATTRIBUTES, *bridge.ADDED_ATTRIBUTES}
_PLAIN = (bool, int, float, str, torch.Size)


@dataclass
class _Call:
    module: nn.Module
    attributes: dict[str, tuple[Any, int]]
    draws: object


class GraphBreaks:
    """`before` and `after` go around every module's call. `report(origin, reason)` gets what they notice."""

    def __init__(self, locator: Locator, report: Callable[[Origin | None, str], None]) -> None:
        self._locator, self._report = locator, report
        self._calls: list[_Call] = []
        self._constants: defaultdict[tuple[int, Any], set[float]] = defaultdict(set)

    def note_host_draw(self) -> None:
        if self._calls:
            self._report(self._locator.caller(), _draws(self._calls[-1].module))

    def before(self, module: nn.Module) -> None:
        self._calls.append(_Call(module, _attributes(module), _host_random_state()))

    def after(self, module: nn.Module, arguments: dict[Any, Any]) -> None:
        while self._calls and self._calls[-1].module is not module:  # an exception skipped their `after`
            self._calls.pop()
        if not self._calls:
            return
        call, kind = self._calls.pop(), type(module).__name__
        for name, now in _attributes(module).items():
            if name in call.attributes and _differ(call.attributes[name], now):
                reason = f"{kind} changes `self.{name}` when it is called; a replay would leave it as it is."
                self._report(self._origin(module, {name}), reason)
        if (draws := _host_random_state()) != call.draws:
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


def _draws(module: nn.Module) -> str:
    return f"{type(module).__name__} draws random numbers on the host; a replay would reuse the first ones."


def _attributes(module: nn.Module) -> dict[str, tuple[Any, int]]:
    """Metrics, and Lightning's private attributes, change outside any graph."""
    if isinstance(module, Metric):
        return {}
    hides_private = is_lightning_module(module)
    return {
        name: (value, len(value) if isinstance(value, list | dict | set) else 0)
        for name, value in (vars(module) | torch_internals.own_buffers(module)).items()
        if name not in _IGNORED and not (hides_private and name.startswith("_"))
    }


def _differ(before: tuple[Any, int], after: tuple[Any, int]) -> bool:
    (old, old_length), (new, new_length) = before, after
    is_equal = old is new or (isinstance(old, _PLAIN) and isinstance(new, _PLAIN) and old == new)
    return not is_equal or old_length != new_length


def _host_random_state() -> object:
    _, keys, *position = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), position
