"""`gather` and `take_along_dim` of int64 data, which the card's graph compiler refuses."""

import torch
from torch import Tensor
from torch.library import Library

from lightning_hpu._core.kernels.dispatch import replace_kernel
from lightning_hpu._core.torch_internals import Operator


def register(library: Library) -> None:
    replace_kernel(library, "gather", _gather, when=_is_int64, out="out")  # `take_along_dim` calls it


def _is_int64(data: Tensor, *_: object, **__: object) -> bool:
    return data.dtype == torch.int64


def _gather(op: Operator, data: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    """Use `index_select`, which takes int64 data. A cast to int32 goes wrong after `cat`."""
    if index.numel() == 0:
        return data.new_empty(index.shape)
    table, rows = torch.atleast_1d(data), torch.atleast_1d(index)
    if table.dim() != rows.dim() or index.is_floating_point():
        return op(data, dim, index)  # for its error
    others = list(rows.shape)
    others[dim] = 1
    for other, size in enumerate(rows.shape):
        if other != dim % rows.dim() and size != table.shape[other]:
            table = table.narrow(other, 0, size)
    # With `dim` outermost, an index that is out of range stays so.
    row_size = rows.numel() // rows.shape[dim]
    positions = rows * row_size + torch.arange(row_size, device=data.device).view(others)
    return table.movedim(dim, 0).reshape(-1).index_select(0, positions.reshape(-1)).view(index.shape)
