"""Keeps ranks together that evaluate unequal numbers of batches, as iterable data that shards itself gives them."""

from collections.abc import Callable, Sequence
from typing import NoReturn

import torch.distributed as dist
from lightning.fabric.utilities.exceptions import MisconfigurationException

from lightning_hpu._core.distributed import interception
from lightning_hpu._core.distributed.store import Exchange


class Evaluation:
    """Follows one pass over some loaders, in which every rank runs all of its own batches.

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
                refuse_sharded(f"The ranks have {[list(own) for own in zip(*counts, strict=True)]} batches")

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
            refuse_sharded(f"Rank {present.index(False)} has {self._steps} batches and others have more")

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


def refuse_sharded(finding: str) -> NoReturn:
    raise MisconfigurationException(
        f"{finding}, but with sharded weights each step needs all of them, and one would wait forever. Load the data"
        ' with `StaticLoader` or a `DistributedSampler`, which pad, or use `strategy="hpu_deepspeed_stage_2"`.'
    )
