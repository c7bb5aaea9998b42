"""Lets a dispatch mode watch a step that has CPU tensors without dimensions among its operands.

In eager mode the bridge marks such an operand as a Python number, for good, and PyTorch then cannot hand it to a
dispatch mode or a Python kernel. The mark must stay, as the bridge reads it later on another thread. A view has none.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_hpu._core import torch_internals
from lightning_hpu._core.stalls import flattened

ERROR = "'toPyObject' wrapped number"
MESSAGE = "A CPU tensor without dimensions has been an operand on the card, and Python kernels can no longer take it."
CURE = "Use a Python number, or move the tensor to the card, as `register_buffer` does."


def is_marked(value: Any) -> bool:
    if not _is_cpu_scalar(value):
        return False
    with torch_internals.without_dispatch_modes():
        try:
            return not isinstance(torch.ops.aten.contiguous(value), Tensor)
        except RuntimeError as error:
            return ERROR in str(error)


def call_with_marked(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call a torch function under a dispatch mode, although an argument may have been marked before."""
    values = flattened((*args, *kwargs.values()))
    if not any(map(is_marked, values)):
        return function(*args, **kwargs)
    with torch_internals.without_dispatch_modes():
        if not _meet_the_card(values):
            return function(*args, **kwargs)
        args, kwargs = torch_internals.tree_map_only(Tensor, _view_if_scalar, (args, kwargs))
    return function(*args, **kwargs)


def kept_unmarked(args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Give an operator views of its CPU scalars, so that those which autograd has saved stay unmarked."""
    values = (*args, *kwargs.values())
    if not (any(map(_is_cpu_scalar, values)) and _meet_the_card(values)):
        return args, kwargs
    return tuple(map(_view_if_scalar, args)), {name: _view_if_scalar(value) for name, value in kwargs.items()}


def _is_cpu_scalar(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_cpu and value.dim() == 0


def _meet_the_card(values: Any) -> bool:
    return any(isinstance(value, Tensor) and value.device.type == "hpu" for value in values)


def _view_if_scalar(value: Any) -> Any:
    return value.view(()) if _is_cpu_scalar(value) else value
