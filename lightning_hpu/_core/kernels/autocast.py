"""The safe autocast policy: float32 is rounded down only as the input of a matrix product, a convolution or attention.

The bridge fixes its operator lists as it loads. These kernels lie on top of its own, and can be taken off again.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.library import Library

from lightning_hpu._core import bridge, torch_internals
from lightning_hpu._core.kernels.dispatch import register
from lightning_hpu._core.torch_internals import Operator

# The bridge lowers the first two groups, and `dot`. All three are treated as on CUDA.
_AS_GIVEN = ("batch_norm", "instance_norm", "dropout", "feature_dropout", "leaky_relu", "mean", "mul")
_IN_FLOAT32 = ("layer_norm", "group_norm", "softmax", "log_softmax")
_IN_WIDEST = ("dot", "vdot", "cross", "grid_sampler", "index_put", "prelu", "scatter_add", "tensordot")

_library: Library | None = None


def choose(*, safe: bool) -> None:
    """A list of operators to lower, if the user gave the bridge one, stands as it is."""
    global _library
    if not safe or bridge.custom_list(bridge.BF16_OPS) is not None:
        _library = None  # which takes its kernels off
    elif _library is None:
        _library = _safe_kernels(also_in_float32=bridge.custom_list(bridge.FP32_OPS) or [])


def _safe_kernels(also_in_float32: list[str]) -> Library:
    library = Library("aten", "IMPL")
    for name in (*_AS_GIVEN, *_IN_FLOAT32, *_IN_WIDEST):
        for op in torch_internals.overloads(f"aten::{name}"):
            kernel: Callable[..., Any] = torch.library.fallthrough_kernel
            is_always_float32 = name in _IN_FLOAT32 or name in also_in_float32
            if (is_always_float32 or name in _IN_WIDEST) and not torch_internals.is_mutable(op):
                kernel = torch_internals.hidden_from_dynamo(partial(_in_float32 if is_always_float32 else _widest, op))
            register(library, op, "AutocastHPU", kernel)
    return library


def _in_float32(op: Operator, /, *args: Any, **kwargs: Any) -> Any:
    with torch_internals.without_autocast():
        return op(*(arg.float() if _is_short(arg) else arg for arg in args), **kwargs)


def _widest(op: Operator, /, *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(arg, Tensor) and arg.dtype == torch.float32 for arg in args):
        return _in_float32(op, *args, **kwargs)
    with torch_internals.without_autocast():
        return op(*args, **kwargs)


def _is_short(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in (torch.bfloat16, torch.float16)
