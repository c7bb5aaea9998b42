"""Parameters in lazy mode, where a move between devices replaces them.

`Module.to` ties the new parameters as the old ones were, and makes the old ones stand for them. No other move does.
"""

import functools
import os
from typing import Any

import torch
from torch import Tensor, nn

__all__ = ["DevicePlacementChanger", "HabanaParameterWrapper", "enable_weight_sharing"]

_Slot = tuple[nn.Module, str]

_successors: dict[int, Tensor] = {}  # by the id of the parameter that each has replaced


class HabanaParameterWrapper(nn.Parameter):
    """What a parameter becomes in `Module.to`, or when its name is first read. It passes all on to its successor."""

    def __getattribute__(self, name: str) -> Any:
        return object.__getattribute__(self if name == "__torch_function__" else _newest(self), name)

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(_newest(self), name, value)

    def __del__(self, forget: Any = _successors.pop) -> None:  # bound early: this may run at exit
        forget(id(self), None)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args = [[_newest(item) for item in arg] if type(arg) is list else _newest(arg) for arg in args]
        kwargs = {name: _newest(value) for name, value in (kwargs or {}).items()}
        if func.__name__ == "__set__" and isinstance(args[1], Tensor) and args[0].device != args[1].device:
            # The assigned values are lost. A parameter that never went through `Module.to` has no such attribute.
            return args[0].change_device_placement(args[1].device)
        return torch._C._disabled_torch_function_impl(func, types, tuple(args), kwargs)


def _newest(value: Any) -> Any:
    while type(value) is HabanaParameterWrapper and id(value) in _successors:
        value = _successors[id(value)]
    return value


def _wrap(parameter: Tensor) -> None:
    if type(parameter) is not HabanaParameterWrapper:
        parameter.__class__ = HabanaParameterWrapper


class DevicePlacementChanger:
    """Moves a parameter's old values to another device. As an attribute of the parameter, it gets into its pickle."""

    def __init__(self, module: nn.Module, name: str) -> None:
        self.module, self.name = module, name

    def __call__(self, device: torch.device) -> None:
        old: Any = self.module._parameters[self.name]
        new = old.clone().to(device)
        _wrap(new)
        new.change_device_placement = self
        self.module._parameters[self.name] = _successors[id(old)] = new


def _parameters(root: nn.Module) -> dict[_Slot, Any]:
    """A tied parameter has several slots. Children come first."""
    found: dict[_Slot, Any] = {}
    for child in root.children():
        found |= _parameters(child)
    return found | {(root, name): value for name, value in root._parameters.items() if value is not None}


def _to(stock: Any, root: nn.Module, *args: Any, **kwargs: Any) -> Any:
    before = _parameters(root)
    for parameter in before.values():
        _wrap(parameter)
    result = stock(root, *args, **kwargs)
    kept: dict[int, Any] = {}
    for (module, name), old in before.items():
        new: Any = module._parameters[name]
        tied = module._parameters[name] = kept.setdefault(id(old), new)
        tied.change_device_placement = DevicePlacementChanger(module, name)
        if new is not old:
            _successors[id(old)] = new  # as in the bridge, a tied one stands for the copy that was just dropped
    return result


def _getattr(stock: Any, module: Any, name: str) -> Any:
    value = stock(module, name)
    try:
        is_checked = name in module.checked_parameters  # as in the bridge, this may enter `__getattr__` again
        module.checked_parameters.add(name)
    except (AttributeError, RecursionError):
        is_checked = False
        module.checked_parameters = {"name"}  # sic: the first name is noted at its second reading
    if type(value) is nn.Parameter and not is_checked:
        _wrap(value)
    return value


def enable_weight_sharing() -> None:
    if os.environ.get("PT_HPU_WEIGHT_SHARING", "1").upper() not in ("ON", "1", "YES", "TRUE", "Y"):
        return
    stock_to, stock_getattr, stock_new = nn.Module.to, nn.Module.__getattr__, nn.Parameter.__new__

    @functools.wraps(stock_to)
    def to(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return _to(stock_to, module, *args, **kwargs)

    def new(cls: Any, data: Any = None, requires_grad: bool = True) -> Any:
        if type(data) is HabanaParameterWrapper:
            return Tensor._make_subclass(cls, data, requires_grad)
        return stock_new(cls, data, requires_grad)

    nn.Module.to = to  # type: ignore[method-assign, assignment]
    nn.Module.__getattr__ = lambda module, name: _getattr(stock_getattr, module, name)  # type: ignore[method-assign]
    nn.Parameter.__new__ = new  # type: ignore[method-assign]
