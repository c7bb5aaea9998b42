"""Keeps ranks together whose data has unequal lengths, as iterable data that shards itself has."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch.distributed as dist
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.fabric.utilities.rank_zero import rank_zero_warn

from lightning_hpu._core.distributed import interception
from lightning_hpu._core.distributed.store import Exchange

_MOST_COUNTED, _COUNTING_SECONDS = 1000, 5.0  # what is left of a stream may be endless
_END = object()


def until_shortest(batches: Iterator[Any], exchange: Exchange, *, is_new_epoch: bool) -> Iterator[Any]:
    """This rank's training batches, for as long as every rank has one."""
    is_first = is_new_epoch
    while True:
        batch = next(batches, _END)
        present = exchange.gather(batch is not _END)
        if not all(present):
            break
        is_first = False
        yield batch
    if any(present):
        if is_first:
            refuse_empty_rank(present.index(False))
        report_left(exchange.gather("0" if batch is _END else _count_with_one_taken(batches)))


def refuse_empty_rank(rank: int) -> NoReturn:
    raise MisconfigurationException(
        f"Rank {rank} has no training batches, and each step needs all ranks. Split the data into at least as many"
        " parts as there are ranks."
    )


def report_left(counts: Sequence[int | str]) -> None:
    left = ", ".join(f"{count} on rank {rank}" for rank, count in enumerate(counts) if str(count) != "0")
    rank_zero_warn(f"The ranks' training data is unequal, so an epoch ends with the shortest. Batches left: {left}.")


def _count_with_one_taken(batches: Iterator[Any]) -> str:
    count, deadline = 1, time.monotonic() + _COUNTING_SECONDS
    for _ in batches:
        count += 1
        if count >= _MOST_COUNTED or time.monotonic() > deadline:
            return f"at least {count}"
    return str(count)


class Evaluation:
    """One pass over some loaders, in which every rank runs all of its own batches.

    Once a rank has run out, a collective in another's step would wait for ever. So it is refused, on all ranks.

    Args:
        counts: For each loader, every rank's number of batches, or None where that is not known.
        needs_all_ranks: Each step is a collective, as it is with sharded weights.
        after_loader: Called on all ranks with a loader's number, and with whether each of them had a batch of it.
    """

    def __init__(
        self,
        counts: Sequence[Sequence[float | None]],
        exchange: Exchange,
        device_type: str,
        *,
        needs_all_ranks: bool,
        after_loader: Callable[[int, list[bool]], None],
    ) -> None:
        self._counts, self._exchange, self._needs_all_ranks = counts, exchange, needs_all_ranks
        self._device_type = device_type
        self._loader, self._steps = 0, 0
        self._have_parted = False  # in the current loader
        self._had_batch: list[bool] = []
        self._after_loader = after_loader
        for of_ranks in counts:
            if needs_all_ranks and _are_known_to_differ(of_ranks):
                _refuse_sharded(f"The ranks have {[list(own) for own in zip(*counts, strict=True)]} batches")

    def before_step(self, loader: int) -> None:
        while self._loader < loader:
            self._finish_loader()
        if not self._have_parted:
            self._compare(has_batch=True)
            if self._have_parted:
                interception.install()
                interception.guards.append(self._guard)
        self._steps += 1

    def finish(self) -> None:
        while self._loader < len(self._counts):
            self._finish_loader()

    def release(self) -> None:
        if self._guard in interception.guards:
            interception.guards.remove(self._guard)

    def _compare(self, *, has_batch: bool) -> None:
        counts = self._counts[self._loader]
        if None in counts:
            present = self._exchange.gather(has_batch)
        else:
            present = [self._steps < (count or 0) for count in counts]
        self._have_parted = any(present) and not all(present)
        if self._steps == 0:
            self._had_batch = present
        if self._have_parted and self._needs_all_ranks:
            _refuse_sharded(f"Rank {present.index(False)} has {self._steps} batches and others have more")

    def _finish_loader(self) -> None:
        if not self._have_parted:
            self._compare(has_batch=False)
        self.release()
        if self._have_parted or _are_known_to_differ(self._counts[self._loader]):
            self._meet(made_collective=False)
        self._after_loader(self._loader, self._had_batch)
        self._loader, self._steps, self._have_parted = self._loader + 1, 0, False

    def _guard(self, call: interception.Call) -> None:
        if call.device_type == self._device_type and len(call.ranks) == dist.get_world_size():
            self._meet(made_collective=True)

    def _meet(self, *, made_collective: bool) -> None:
        if any(self._exchange.gather(made_collective)):
            raise MisconfigurationException(
                "The ranks have unequal numbers of batches, and a step made a collective call after one had run out."
                " Use `all_gather`, and `sync_dist=True` with `on_step=True`, only at the end of the epoch. Or load"
                " the data with `StaticLoader`, which gives every rank equally many batches."
            )


def _are_known_to_differ(counts: Sequence[float | None]) -> bool:
    return None not in counts and len(set(counts)) > 1


def _refuse_sharded(finding: str) -> NoReturn:
    raise MisconfigurationException(
        f"{finding}, but with sharded weights each step needs all of them, and one would wait forever. Load the data"
        ' with `StaticLoader` or a `DistributedSampler`, which pad, or use `strategy="hpu_deepspeed_stage_2"`.'
    )
