"""`norm` of a sharded tensor.

On a card PyTorch takes an older operator for it than on CUDA. `DTensor` lacks that in torch 2.9, and later takes its
empty list of dimensions, which means all of them, for none.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.library import Library

from lightning_hpu._core import torch_internals
from lightning_hpu._core.kernels.dispatch import wrap


def register(library: Library) -> None:
    for overload in ("ScalarOpt_dim", "ScalarOpt_dim_dtype"):
        wrap(library, torch_internals.operator(f"aten::norm.{overload}"), "AutogradHPU", _norm)


def _norm(
    stock: Callable[..., Tensor],
    x: Tensor,
    order: float | None,
    dim: Sequence[int],
    keepdim: bool = False,
    **dtype: Any,
) -> Tensor:
    if not hasattr(x, "placements"):  # importing `DTensor` would slow every start
        return stock(x, order, dim, keepdim, **dtype)
    norm: Tensor = torch.linalg.vector_norm(x, 2 if order is None else order, dim or None, keepdim, **dtype)
    return norm
