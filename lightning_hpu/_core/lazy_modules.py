"""Keeps models in lazy mode as portable as they are in eager mode.

The lazy bridge hooks every module and wraps every parameter. Left alone, such a model cannot be scripted, its pickle
opens only where the bridge is installed, and it cannot take Lightning's lazily loaded weights.
"""

import os
from collections.abc import Callable
from functools import cache
from typing import Any

from torch import Tensor, nn

from lightning_hpu._core import bridge, kernels, library_internals


@cache
def install() -> None:
    """Keep the bridge's hooks off new modules, and repair its parameters. Call this after the bridge has loaded."""
    if _is_needed():
        nn.modules.module.register_module_module_registration_hook(_on_registration)
        bridge.when_parameters_are_wrapped(_repair_parameters)


def adopt(model: nn.Module) -> None:
    """Remove the hooks of a model that was built before the plugin was imported."""
    if _is_needed():
        for module in model.modules():
            _remove_naming_hooks(module)


def _is_needed() -> bool:
    return bridge.is_lazy() and kernels.are_wanted()


def _remove_naming_hooks(module: nn.Module) -> None:
    """Remove the hooks by which the bridge names graph nodes, unless its quantisation needs those names."""
    if not os.environ.get("PT_HPU_INFERENCE_MODE"):
        library_internals.remove_forward_hooks(module, bridge.owns)


def _on_registration(parent: nn.Module, name: str, module: nn.Module | None) -> None:
    if module is not None:  # the bridge has just hooked it
        _remove_naming_hooks(module)


def _repair_parameters(wrapper: Any, placement_changer: Any) -> None:
    stock = wrapper.__torch_function__

    def torch_function(_: type, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for kind in types:
            if not issubclass(kind, Tensor):  # such as a lazily loaded tensor, which must get its turn
                return NotImplemented
        return stock(func, types, args, kwargs)

    wrapper.__torch_function__ = classmethod(torch_function)
    # `Module.to` leaves one on each parameter, and makes a new one whenever it is called. It unpickles as None.
    placement_changer.__reduce__ = lambda _: (type(None), ())
