"""`norm()` of a sharded tensor, which would be that of this rank's shard.

On a card PyTorch asks for the norm over no dimensions, meaning all of them, and `DTensor` takes that literally.
"""

from collections.abc import Callable, Sequence

from torch import Tensor
from torch.library import Library

from lightning_hpu._core import torch_internals
from lightning_hpu._core.kernels.dispatch import wrap


def register(library: Library) -> None:
    wrap(library, torch_internals.operator("aten::frobenius_norm.dim"), "AutogradHPU", _frobenius_norm)


def _frobenius_norm(stock: Callable[..., Tensor], x: Tensor, dim: Sequence[int], keepdim: bool = False) -> Tensor:
    is_sharded = hasattr(x, "placements")  # importing `DTensor` would slow every start
    norm: Tensor = x.norm(2, keepdim=keepdim) if is_sharded and not dim else stock(x, dim, keepdim)
    return norm
