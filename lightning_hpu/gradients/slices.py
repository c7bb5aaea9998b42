"""Averages a buffer in slices, so that its start can travel while the backward pass still fills the rest."""

from bisect import bisect_right
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# Smaller slices would pay more in latency than they hide.
_LEAST_BYTES, _MOST_SLICES = 8 << 20, 8

_Transfer = tuple[Tensor, Tensor, Any]  # a slice, the same in the wire's type, and its collective


class Slices:
    """Every rank starts the same collectives in the same order. When it starts them is its own affair."""

    def __init__(self, buffer: Tensor, wire_dtype: torch.dtype, *, whole: bool) -> None:
        count = 1 if whole else min(buffer.nbytes // _LEAST_BYTES, _MOST_SLICES)
        self._slices = buffer.chunk(count) if count > 1 else (buffer,)
        self._ends = list(accumulate(map(len, self._slices)))
        keeps_type = wire_dtype == torch.float32 or buffer.is_complex()
        self._wire_dtype = torch.promote_types(buffer.dtype, torch.float32) if keeps_type else wire_dtype
        self._ranks = torch.tensor(dist.get_world_size(), dtype=torch.float32, device="cpu")  # spares a conversion
        self._under_way: list[_Transfer] = []

    def __len__(self) -> int:
        return len(self._slices)

    def start(self, ready: int) -> None:
        """Start the slices that lie within the first `ready` elements."""
        for index in range(len(self._under_way), bisect_right(self._ends, ready)):
            self._under_way.append(self._reduce(self._slices[index], async_op=True))

    def has_started(self, element: int) -> bool:
        return bool(self._under_way) and element < self._ends[len(self._under_way) - 1]

    def finish(self) -> None:
        if len(self._slices) == 1:
            return _receive(*self._reduce(self._slices[0], async_op=False))
        self.start(self._ends[-1])
        while self._under_way:
            _receive(*self._under_way.pop(0))

    def _reduce(self, piece: Tensor, async_op: bool) -> _Transfer:
        wire = piece if piece.dtype == self._wire_dtype else piece.to(self._wire_dtype)
        return piece, wire, dist.all_reduce(wire.div_(self._ranks), async_op=async_op)


def _receive(piece: Tensor, wire: Tensor, work: Any) -> None:
    if work is not None:
        work.wait()
    if wire is not piece:
        piece.copy_(wire)
