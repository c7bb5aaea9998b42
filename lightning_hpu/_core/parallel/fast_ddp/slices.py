"""The memory of some gradients, in slices, so that the first can travel while the backward pass fills the rest."""

import copy
import sys
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise
from operator import gt
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_hpu._core import torch_internals

_ALIGNMENT = 8  # elements; fused optimizers vectorise only over aligned gradients
_LEAST_BYTES = 4 << 20  # for a smaller buffer, slices would pay more in latency than they hide
_FIRST_SHARE, _LARGEST_SHARE = 1 / 128, 1 / 16
_LEAST_MEAN_BYTES = 64 << 10  # for smaller gradients, a hook on each costs more than overlap hides

_Transfer = tuple[Tensor, Tensor, Any]  # a slice, the same in the wire's type, and its collective


class Slices:
    """Averages its slices in one order on every rank, though each rank may start them at other moments.

    Each slice has a storage of its own, because on a card a collective holds up every use of its storage.

    Attributes:
        views: Each parameter's gradient.
        spans: The indices of each slice's gradients.
    """

    def __init__(self, parameters: Sequence[Tensor], wire_dtype: torch.dtype, *, whole: bool, gapless: bool) -> None:
        self._whole, self._gapless = whole, gapless
        self.lay_out(parameters)
        dtype = parameters[0].dtype
        keeps_type = wire_dtype == torch.float32 or dtype.is_complex
        self._wire_dtype = torch.promote_types(dtype, torch.float32) if keeps_type else wire_dtype
        self._ranks = dist.get_world_size()
        self._under_way: list[_Transfer] = []

    def lay_out(self, parameters: Sequence[Tensor]) -> None:
        """Allocate slices for these parameters, after letting go of any earlier ones."""
        self._slices: list[Tensor] = []
        self.views: list[Tensor] = []
        self._homes: list[tuple[Tensor, int]] = []  # each view's slice, and its offset there
        self._ends = [len(parameters)] if self._whole else _ends([parameter.nbytes for parameter in parameters])
        self.spans = [range(*pair) for pair in pairwise([0, *self._ends])]
        # Without gaps, a card clips a slice as one tensor.
        alignment = 1 if self._gapless or parameters[0].device.type == "hpu" else _ALIGNMENT
        spare = 0 if self._gapless else len(parameters)
        for span in self.spans:
            self._add_slice(parameters[span.start : span.stop], alignment, spare if span.stop == len(parameters) else 0)
        self.views = [_view(parameter, *home) for parameter, home in zip(parameters, self._homes, strict=True)]
        self._own_references = sys.getrefcount(self.views[0])
        self._own_users = list(map(torch_internals.storage_users, self._slices))

    def are_kept(self, dropped: Sequence[int]) -> bool:
        """Say whether anyone else holds one of these views, which are no parameter's gradient, or an alias of one."""
        if not dropped or self._under_way:
            return False
        is_held = any(sys.getrefcount(self.views[index]) > self._own_references for index in dropped)
        return is_held or any(map(gt, map(torch_internals.storage_users, self._slices), self._own_users))

    def without_views(self) -> "Slices":
        """Return an object that can still average the present slices once `lay_out` has replaced them."""
        earlier = copy.copy(self)
        earlier.views, earlier._under_way = [], []
        return earlier

    @property
    def flags(self) -> Tensor:
        """One element per parameter, at the end of the last slice. Slices that are `gapless` have none."""
        return self._slices[-1][-len(self.views) :]

    def _add_slice(self, parameters: Sequence[Tensor], alignment: int, spare: int) -> None:
        *offsets, size = accumulate((p.numel() + -p.numel() % alignment for p in parameters), initial=0)
        buffer = parameters[0].new_zeros(max(size + spare, 1))
        self._slices.append(buffer)
        self._homes += [(buffer, offset) for offset in offsets]

    def is_loose(self, index: int) -> bool:
        """Say whether `grad.data = ...` has given the view other memory."""
        view, (buffer, offset) = self.views[index], self._homes[index]
        if self._gapless:  # in lazy mode, a view's storage can lag behind its buffer's
            return view.storage_offset() != offset
        return not torch_internals.share_memory(view, buffer)

    def views_to_renew(self) -> range:
        every = range(len(self.views))
        if any(map(self.is_loose, every)):
            return every
        # Other memory has the offset 0 too. Renewing one view needlessly costs only a copy.
        return range(0 if torch_internals.share_memory(self.views[0], self._slices[0]) else 1)

    def renew_view(self, index: int, parameter: Tensor) -> None:
        self.views[index] = _view(parameter, *self._homes[index])

    def __len__(self) -> int:
        return len(self._slices)

    def zero(self) -> None:
        for buffer in self._slices:
            buffer.zero_()

    def due(self, ready: int) -> list[range]:
        """Give the spans of the slices that have not started, and lie within the first `ready` gradients."""
        return self.spans[len(self._under_way) : bisect_right(self._ends, ready)]

    def start_next(self) -> None:
        self._under_way.append(self._send(self._slices[len(self._under_way)], async_op=True))

    def has_started(self, gradient: int) -> bool:
        return bool(self._under_way) and gradient < self._ends[len(self._under_way) - 1]

    def finish(self) -> None:
        if len(self._slices) == 1:
            self._receive(*self._send(self._slices[0], async_op=False))
            return
        while len(self._under_way) < len(self._slices):
            self.start_next()
        self.receive_started()

    def receive_started(self) -> None:
        while self._under_way:
            self._receive(*self._under_way.pop(0))

    def wait_on_host(self) -> None:
        """Wait, after `finish`, until the last collective has ended. Every rank must then have begun it."""
        self._slices[-1][:1].cpu()

    def _send(self, buffer: Tensor, async_op: bool) -> _Transfer:
        wire = buffer if buffer.dtype == self._wire_dtype else buffer.to(self._wire_dtype)
        return buffer, wire, dist.all_reduce(wire, async_op=async_op)

    def _receive(self, buffer: Tensor, wire: Tensor, work: Any) -> None:
        if work is not None:
            work.wait()
        wire.div_(self._ranks)  # only now: the lazy bridge's shortcut needs the buffer as its views have filled it
        if wire is not buffer:
            buffer.copy_(wire)


def _view(parameter: Tensor, buffer: Tensor, offset: int) -> Tensor:
    strides = torch.empty_like(parameter, device="meta").stride()  # keeps channels-last
    return buffer.as_strided(parameter.shape, strides, offset).data  # `.data` has a version counter of its own


def _ends(sizes: list[int]) -> list[int]:
    """Say after how many gradients each slice ends. The first are small, so that the link starts early."""
    total = sum(sizes)
    if total < max(_LEAST_BYTES, len(sizes) * _LEAST_MEAN_BYTES):
        return [len(sizes)]
    ends, filled, share = [], 0, _FIRST_SHARE
    for count, size in enumerate(sizes[:-1], start=1):
        filled += size
        if filled >= share * total:
            ends.append(count)
            filled, share = 0, min(2 * share, _LARGEST_SHARE)
    return [*ends, len(sizes)]
