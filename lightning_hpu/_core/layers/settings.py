"""Learns which attributes a layer's `forward` reads, and tells when one has changed."""

import inspect
from typing import Any, NamedTuple

import torch
from torch import nn

from lightning_hpu._core import bridge

_PLAIN = type(None), type(...), bool, int, float, str, torch.dtype


class Settings(NamedTuple):
    """The constants and the methods on which a layer's result depends. An ellipsis stands for a missing attribute."""

    forward: Any
    methods: tuple[tuple[str, Any], ...]
    constants: tuple[tuple[str, Any], ...]

    def hold_for(self, layer: nn.Module) -> bool:
        """Whether all are as they were. Dynamo turns this into guards."""
        for name, value in self.constants:
            now = getattr(layer, name, ...)
            if isinstance(now, torch.Tensor) or now != value:
                return False
        for name, function in self.methods:
            if name in layer.__dict__ or getattr(type(layer), name) is not function:
                return False
        return type(layer).forward is self.forward


def record_reads(stand_in: nn.Module, names: set[str]) -> None:
    """Have this copy of a layer add the name of each attribute that is read, and raise if one is set."""
    kind: Any = type(stand_in)

    def read(self: nn.Module, name: str) -> Any:
        if name not in bridge.ADDED_ATTRIBUTES:
            names.add(name)
        return kind.__getattribute__(self, name)

    def write(self: nn.Module, name: str, value: Any) -> None:
        if name not in bridge.ADDED_ATTRIBUTES:
            raise TypeError(f"The layer keeps state in `{name}`.")
        vars(self)[name] = value

    methods = {"__getattribute__": read, "__setattr__": write}
    object.__setattr__(stand_in, "__class__", type(kind.__name__, (kind,), methods))


def settings_of(layer: nn.Module, names: set[str]) -> Settings | None:
    """Return these attributes and the class's constants, or None if one could change unseen, as a buffer can."""
    own_classes = [kind for kind in type(layer).__mro__ if kind not in nn.Module.__mro__]
    names = names | {name for kind in own_classes for name, value in vars(kind).items() if _is_plain(value)}
    values = {name: getattr(layer, name, ...) for name in sorted(names) if not name.startswith("__")}
    methods = {name: x.__func__ for name, x in values.items() if inspect.ismethod(x) and x.__self__ is layer}
    constants = {name: value for name, value in values.items() if name not in methods}
    if not all(map(_is_plain, constants.values())):
        return None
    return Settings(type(layer).forward, tuple(methods.items()), tuple(constants.items()))


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, tuple) else isinstance(value, _PLAIN)
