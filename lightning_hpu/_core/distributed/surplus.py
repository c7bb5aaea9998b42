"""Trains on all of the data where the ranks have unequal shares of it.

Every step needs a batch on every rank. A rank that has run out gets the surplus of those that have not, through the
hosts. An epoch ends when fewer batches are left than there are ranks.
"""

import io
import itertools
import pickle
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.fabric.utilities.rank_zero import rank_zero_warn
from torch import Tensor

from lightning_hpu._core.distributed import layout
from lightning_hpu._core.distributed.store import Exchange

REMEDY = "Give every rank equally many batches, as `StaticLoader` and a `DistributedSampler` do."


class SharedEpoch(Iterator[Any]):
    """Yields equally many batches on every rank, and no batch twice. All ranks must ask for each batch."""

    def __init__(self, own_batches: Iterator[Any], exchange: Exchange) -> None:
        self.steps = 0
        self.left_out = 0
        self.has_ended = False
        self._own_batches, self._exchange = own_batches, exchange
        self._rank, self._size = layout.data_rank_and_size()
        self._peers = layout.data_peers()
        self._readers = list(range(self._size))  # the ranks that have not run out

    @property
    def has_parted(self) -> bool:
        """Whether some ranks have run out and the epoch goes on."""
        return len(self._readers) < self._size and not self.has_ended

    def __next__(self) -> Any:
        own, counts = self._read_step()
        if sum(counts) < self._size:
            self._end(counts)
            raise StopIteration
        takers = [rank for rank, count in enumerate(counts) if count == 0]
        return self._hand_over(own, counts, takers) if takers else own[0]

    def skip(self, steps: int) -> None:
        """Read past some steps, and hand nothing over."""
        for _ in range(steps):
            self._read_step()

    def _read_step(self) -> tuple[list[Any], list[int]]:
        """Read until the ranks together hold one batch for each. Give this rank's, and how many each holds."""
        own: list[Any] = []
        counts = [0] * self._size
        while (missing := self._size - sum(counts)) and self._readers:
            # The turn moves on with each step, so that the remaining shares are read at the same pace.
            asked = Counter(self._readers[(self.steps + turn) % len(self._readers)] for turn in range(missing))
            batches = list(itertools.islice(self._own_batches, asked[self._rank]))
            own += batches
            found = self._exchange.gather(len(batches))[self._peers.start :: self._peers.step]
            counts = [count + more for count, more in zip(counts, found, strict=True)]
            self._readers = [rank for rank in self._readers if found[rank] == asked[rank]]
        self.steps += not missing
        return own, counts

    def _hand_over(self, own: list[Any], counts: Sequence[int], takers: Sequence[int]) -> Any:
        rank_zero_warn(
            "The ranks have unequal shares of the training data, so those that run out get the surplus batches of the"
            f" others. That passes through the hosts, and is slower. {REMEDY}"
        )
        givers = [rank for rank, count in enumerate(counts) for _ in range(count - 1)]
        own_takers = [self._peers[taker] for giver, taker in zip(givers, takers, strict=True) if giver == self._rank]
        parcel = self._exchange.deliver(dict(zip(own_takers, map(_pack, own[1:]), strict=True)))
        return own[0] if own else pickle.loads(parcel)

    def _end(self, counts: Sequence[int]) -> None:
        if sum(counts):
            self.left_out = sum(counts)
            report_left_out(self.left_out)
        self.has_ended = True


def report_left_out(count: int) -> None:
    rank_zero_warn(f"The epoch ends with {count} of its batches left out, which are too few for a step on all ranks.")


def refuse_too_few(count: int) -> NoReturn:
    raise MisconfigurationException(
        f"The {layout.data_rank_and_size()[1]} ranks have {count} training batches in all, and each step needs one on"
        " every rank. Use smaller batches or fewer cards."
    )


def _pack(batch: Any) -> bytes:
    file = io.BytesIO()
    try:
        _BatchPickler(file).dump(batch)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise MisconfigurationException(
            f"A rank has run out of training data, and a surplus batch cannot be pickled for it: {error}. {REMEDY}"
        ) from error
    return file.getvalue()


class _BatchPickler(pickle.Pickler):
    """Pickles only the values of a tensor. A view would take its whole storage along, which may be the data set."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not Tensor or value.layout != torch.strided or value.is_nested or not value.numel():
            return NotImplemented
        dense = torch.empty(value.numel(), dtype=value.dtype, device="cpu").copy_(value.detach().cpu().reshape(-1))
        content = bytearray(dense.view(torch.uint8).numpy())
        return _rebuild_tensor, (content, value.dtype, value.shape, value.device.type, value.requires_grad)


def _rebuild_tensor(content: bytearray, dtype: torch.dtype, shape: torch.Size, device: str, needs_grad: bool) -> Tensor:
    return torch.frombuffer(content, dtype=dtype).view(shape).to(device, copy=True).requires_grad_(needs_grad)
