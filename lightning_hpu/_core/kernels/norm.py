"""On a card `norm` takes an older operator than on CUDA. This sends two cases to the newer one, `linalg.vector_norm`.

The infinity norm has its fix for NaN there. And `DTensor` lacks the older operator in torch 2.9, and later takes its
empty list of dimensions, which means all of them, for none.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.library import Library

from lightning_hpu._core import torch_internals
from lightning_hpu._core.kernels.dispatch import wrap

_DEFAULTS: tuple[Any, ...] = (2, (), False)


def register(library: Library) -> None:
    for overload in ("Scalar", "ScalarOpt_dtype", "ScalarOpt_dim", "ScalarOpt_dim_dtype", "out", "dtype_out"):
        for key in ("AutogradHPU", "HPU"):
            wrap(library, torch_internals.operator(f"aten::norm.{overload}"), key, _norm)


def _norm(stock: Callable[..., Tensor], x: Tensor, *args: Any, **dtype_and_out: Any) -> Tensor:
    order, dim, keepdim = args + _DEFAULTS[len(args) :]
    is_sharded = hasattr(x, "placements")  # importing `DTensor` would slow every start
    if not (is_sharded or order in (math.inf, -math.inf)):
        return stock(x, *args, **dtype_and_out)
    norm: Tensor = torch.linalg.vector_norm(x, 2 if order is None else order, dim or None, keepdim, **dtype_and_out)
    return norm
