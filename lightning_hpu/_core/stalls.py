"""Notices the operators that make the host wait for the card. It works on any card, through PyTorch alone."""

import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from lightning_hpu._core import torch_internals

Stall = Literal["host_read", "dynamic_shape"]

_INDEXING = {"aten::index", "aten::index_put", "aten::index_put_", "aten::_index_put_impl_"}
_FRAMEWORK = (str(Path(torch.__file__).parent) + "/", str(Path(__file__).parents[1]) + "/")


class OperatorWatcher(torch_internals.DispatchMode):
    """Calls `observe(operator, args, kwargs, result)` after each operator that reaches a kernel."""

    def __init__(self, observe: Callable[[Any, Any, Any, Any], None]) -> None:
        super().__init__()
        self._observe = observe

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # In inference mode, operators such as `item` arrive whole, where autograd would have taken them apart.
        if torch_internals.is_composite(func):
            with self:
                return torch_internals.decompose(func, *args, **kwargs)
        return self.run(func, args, kwargs)

    def run(self, func: Any, args: Any, kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        self._observe(func, args, kwargs, result)
        return result


def flattened(values: Iterable[Any]) -> list[Any]:
    """An operator's arguments or results, whose lists are one level deep."""
    return [item for value in values for item in (value if isinstance(value, list | tuple) else (value,))]


def classify(func: Any, args: Any, kwargs: Any, result: Any) -> Stall | None:
    """How this call makes the host wait, if it does."""
    if not any(isinstance(value, Tensor) and value.device.type == "hpu" for value in flattened(args)):
        return None
    name = torch_internals.base_name(func)
    if name in _INDEXING:
        return "dynamic_shape" if any(i is not None and i.dtype == torch.bool for i in args[1]) else None
    if torch.Tag.dynamic_output_shape in func.tags:
        return "dynamic_shape" if kwargs.get("output_size") is None else None
    if torch.Tag.data_dependent_output in func.tags or (isinstance(result, Tensor) and result.is_cpu):
        return "host_read"
    return None


def calling_line() -> str:
    """`file:line` of the innermost caller outside PyTorch and this package."""
    frame: Any = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_FRAMEWORK):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
