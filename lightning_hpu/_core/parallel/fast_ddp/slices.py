"""Averages gradients in slices, so that the first can travel while the backward pass makes the rest."""

from collections.abc import Callable, Container, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_hpu._core import torch_internals
from lightning_hpu._core.parallel.fast_ddp.packing import Packing, Plan

_ALIGNMENT = 8  # elements; fused optimizers vectorise only over aligned gradients
_LEAST_BYTES = 4 << 20  # for fewer gradients, slices would pay more in latency than they hide
_FIRST_SHARE, _LARGEST_SHARE = 1 / 128, 1 / 16
_LEAST_MEAN_BYTES = 64 << 10  # for smaller gradients, a hook on each costs more than overlap hides

_storages: WeakSet[torch.UntypedStorage] = WeakSet()  # those of the slices that are still in use


def is_borrowed(gradient: Tensor) -> bool:
    """Say whether a gradient lies in a larger buffer that is no slice, as one that a script zeroes as a whole."""
    if gradient.is_sparse:
        return False
    storage = gradient.untyped_storage()
    return torch_internals.is_view(gradient) or (storage.nbytes() > gradient.nbytes and storage not in _storages)


class _Slice(NamedTuple):
    members: list[int]  # the indices of its gradients, in the order in which they lie
    places: list[tuple[torch.Size, tuple[int, ...], int]]  # the shape, the strides and the offset of each
    size: int
    plan: Plan


class Layout:
    """Says where in which slice each gradient lies. It holds no gradient and no parameter.

    The last slice ends with a flag for each parameter, which says whether any rank has used it.

    Attributes:
        ends: After how many gradients each slice ends.
        suits_overlap: Whether starting slices during the backward pass would pay.
    """

    def __init__(self, parameters: Sequence[Tensor], wire_dtype: torch.dtype) -> None:
        self.dtype, self.device = parameters[0].dtype, parameters[0].device
        if wire_dtype == torch.float32 or self.dtype.is_complex:
            wire_dtype = torch.promote_types(self.dtype, torch.float32)
        sizes = [parameter.nbytes for parameter in parameters]
        self.ends = _ends(sizes)
        self.suits_overlap = len(self.ends) > 1 and sum(sizes) >= len(sizes) * _LEAST_MEAN_BYTES
        models = [torch.empty_like(parameter, device="meta") for parameter in parameters]  # keeps channels-last
        self.slices = [_slice(models, range(*pair), wire_dtype) for pair in pairwise([0, *self.ends])]
        self.all_used = torch.ones(len(parameters), dtype=self.dtype, device=self.device)
        self.pack = Packing(len(self.ends))

    def zeros(self, indices: Sequence[int]) -> list[Tensor]:
        """Return gradients of zeros for these parameters, in one launch."""
        places = dict(pair for one in self.slices for pair in zip(one.members, one.places, strict=True))
        *offsets, size = accumulate((places[index][0].numel() for index in indices), initial=0)
        zeros = self.all_used.new_zeros(size)
        # `.data` has a version counter of its own.
        return [zeros.as_strided(*places[index][:2], at).data for index, at in zip(indices, offsets, strict=True)]


class _Transfer(NamedTuple):
    slice: _Slice
    gradients: list[Tensor | None]
    wire: Tensor


class Averaging:
    """Averages the slices once, in one order on every rank, though each rank may start them at other moments.

    Each slice is new memory, and its gradients become views of it. So nothing is zeroed or overwritten, and the slice
    lives as long as they do. It is also a storage of its own, since on a card a collective holds up its whole storage.

    Args:
        gradient: Gives the gradient at an index, or None if this rank has none.
        borrowed: The ids of the gradients that must keep their memory. Their averages are copied back.
        will_recur: Whether later steps have this layout too, so that compiling for it pays.
    """

    def __init__(
        self, layout: Layout, gradient: Callable[[int], Tensor | None], borrowed: Container[int], *, will_recur: bool
    ) -> None:
        self._borrowed = borrowed
        self._layout, self._gradient, self._will_recur = layout, gradient, will_recur
        self._transfers: list[_Transfer] = []
        self._collectives: list[Any] = []

    @property
    def started(self) -> int:
        """How many slices have started."""
        return len(self._transfers)

    def start_next(self) -> None:
        """Start a slice other than the last, whose gradients are final."""
        self._pack_next()
        self._send()

    def finish(self, unused: Sequence[int], wanted: Sequence[int]) -> dict[int, Tensor]:
        """Average the remaining slices, and return the averages of those `wanted` gradients that other ranks had.

        `unused` are the parameters that this rank has not used, and `wanted` those of them that it trains. Only a
        rank that wants any waits for the card.
        """
        flags = self._layout.all_used
        if unused:
            flags = torch.ones_like(flags, device="cpu").index_fill_(0, torch.tensor(unused, device="cpu"), 0)
            flags = flags.to(self._layout.device, non_blocking=True)
        while (left := len(self._layout.slices) - self.started) > 0:
            self._pack_next(*[flags] * (left == 1))
        self._send()  # only now: in lazy mode, a collective between two slices would cut the backward graph
        transfers = self.receive()
        if not wanted:
            return {}
        is_used = transfers[-1].wire[-len(flags) :].tolist()
        wanted = [index for index in wanted if is_used[index]]
        places = {
            index: (transfer.wire, place)
            for transfer in transfers
            for index, place in zip(transfer.slice.members, transfer.slice.places, strict=True)
        }
        return {index: places[index][0].as_strided(*places[index][1]).data for index in wanted}

    def receive(self) -> list[_Transfer]:
        """Wait for the slices that have started, and return them in the gradients' type."""
        received = []
        while self._transfers:
            transfer, collective = self._transfers.pop(0), self._collectives.pop(0)
            if collective is not None:
                collective.wait()
            if transfer.wire.dtype != self._layout.dtype:
                transfer = _Transfer(transfer.slice, transfer.gradients, transfer.wire.to(self._layout.dtype))
                self._adopt(transfer)
            if self._borrowed:
                self._copy_back(transfer)
            _storages.add(transfer.wire.untyped_storage())
            received.append(transfer)
        return received

    def _pack_next(self, *flags: Tensor) -> None:
        layout = self._layout
        one = layout.slices[self.started]
        gradients = list(map(self._gradient, one.members))
        missing = [index for index, gradient in zip(one.members, gradients, strict=True) if gradient is None]
        zeros = iter(layout.zeros(missing) if missing else ())
        complete = [next(zeros) if gradient is None else gradient for gradient in gradients]
        wire = layout.pack(one.plan, [*complete, *flags], will_recur=self._will_recur)
        if (len(wire), complete[0].dtype) != (one.size + sum(map(len, flags)), layout.dtype):
            raise RuntimeError(
                "A parameter has changed its size or its type during training, which fast DDP cannot follow. Make a new"
                " parameter in its place, and add that to the optimizer."
            )
        self._transfers.append(_Transfer(one, gradients, wire))
        if wire.dtype == layout.dtype:  # this frees the gradients' first memory
            self._adopt(self._transfers[-1])

    def _send(self) -> None:
        for transfer in self._transfers[len(self._collectives) :]:
            self._collectives.append(dist.all_reduce(transfer.wire, async_op=len(self._layout.slices) > 1))

    def _adopt(self, transfer: _Transfer) -> None:
        """Make the gradients views of the slice. They stay the same objects, for a script that holds one."""
        view, borrowed = transfer.wire.as_strided, self._borrowed
        for gradient, place in zip(transfer.gradients, transfer.slice.places, strict=True):
            if gradient is not None and id(gradient) not in borrowed:
                gradient.data = view(*place)

    def _copy_back(self, transfer: _Transfer) -> None:
        for gradient, place in zip(transfer.gradients, transfer.slice.places, strict=True):
            if gradient is not None and id(gradient) in self._borrowed:
                gradient.detach().copy_(transfer.wire.as_strided(*place))


def _slice(models: Sequence[Tensor], span: range, wire_dtype: torch.dtype) -> _Slice:
    # Odd sizes go last, so that the others are aligned. Slices with the same shapes then also share a compiled graph.
    members = sorted(span, key=lambda index: (models[index].numel() % _ALIGNMENT > 0, models[index].shape))
    own = [models[index] for index in members]
    *offsets, size = accumulate(map(Tensor.numel, own), initial=0)
    orders = tuple((place, model.dim_order()) for place, model in enumerate(own) if not model.is_contiguous())
    places = [(model.shape, model.stride(), offset) for model, offset in zip(own, offsets, strict=True)]
    return _Slice(members, places, size, Plan(dist.get_world_size(), wire_dtype, orders))


def _ends(sizes: list[int]) -> list[int]:
    """Say after how many gradients each slice ends. The first are small, so that the link starts early."""
    total = sum(sizes)
    if total < _LEAST_BYTES:
        return [len(sizes)]
    ends, filled, share = [], 0, _FIRST_SHARE
    for count, size in enumerate(sizes[:-1], start=1):
        filled += size
        if filled >= share * total:
            ends.append(count)
            filled, share = 0, min(2 * share, _LARGEST_SHARE)
    return [*ends, len(sizes)]
