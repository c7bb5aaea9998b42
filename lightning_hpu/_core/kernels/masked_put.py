"""`x[mask] = value` in lazy mode, where a graph that also assigns by index fails to launch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.library import Library

from lightning_hpu._core import bridge
from lightning_hpu._core.kernels.dispatch import replace
from lightning_hpu._core.torch_internals import Operator


def register(library: Library) -> None:
    if bridge.is_lazy():
        replace(library, "_index_put_impl_", _put, when=_has_mask, traced=False)


def _has_mask(x: Tensor, indices: Sequence[Tensor | None], *_: object) -> bool:
    return any(index is not None and index.dtype == torch.bool for index in indices)


def _put(
    op: Operator, x: Tensor, indices: Sequence[Tensor | None], value: Tensor, accumulate: bool = False, *args: Any
) -> Tensor:
    """Fill in a single value, without a wait. For several the host waits anyway, so they get a graph of their own."""
    *whole, mask = indices
    if mask is not None and all(index is None for index in whole) and value.dim() == 0 and not accumulate:
        rest = x.shape[len(whole) :]
        if rest[: mask.dim()] == mask.shape and value.dtype == x.dtype:
            spread = mask.to(x.device).view([*mask.shape, *[1] * (len(rest) - mask.dim())])
            return x.copy_(torch.where(spread, value, x))
    bridge.mark_step()
    op(x, indices, value, accumulate, *args)
    bridge.mark_step()
    return x
