"""Reads training loaders through a `SharedEpoch`, where the ranks' shares may be unequal."""

import copy
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from lightning.fabric.utilities.data import sized_len
from lightning.fabric.utilities.exceptions import MisconfigurationException
from torch.utils.data import IterableDataset

from lightning_hpu._core.distributed import interception, layout, surplus, unequal
from lightning_hpu._core.distributed.store import Exchange
from lightning_hpu.data import StaticLoader

_END = object()


def true_length(loader: Any) -> float | None:
    """Give the number of batches, or None if only reading can tell.

    Iterable data that shards itself often gives the length of the whole.
    """
    length = sized_len(loader)
    if isinstance(loader, StaticLoader):  # all ranks get equally many
        return math.inf if length is None else length
    return None if isinstance(getattr(loader, "dataset", loader), IterableDataset) else length


class Lengths:
    """Holds what every rank knows of its loader's length. All ranks must build it together."""

    def __init__(self, loader: Any, exchange: Exchange) -> None:
        true, stated = zip(*exchange.gather([true_length(loader), sized_len(loader)]), strict=True)
        self.are_equal = None not in true and len(set(true)) == 1
        self.are_sure = None not in true
        self.stated: tuple[int, ...] = () if None in stated else stated

    @property
    def steps(self) -> int | None:
        """The number of steps that the batches of all ranks make."""
        return sum(self.stated) // len(self.stated) if self.stated else None


def for_training(loader: Any, exchange: Exchange) -> Any:
    """Give a loader that has equally many batches on every rank: this one if it has, or else a `SharedLoader`."""
    lengths = Lengths(loader, exchange)
    if lengths.are_equal:
        return loader
    total = sum(lengths.stated[:: layout.ranks_per_batch])
    if lengths.steps == 0 and total:
        surplus.refuse_too_few(total)
    if lengths.are_sure and (left_out := total % layout.data_rank_and_size()[1]):
        surplus.report_left_out(left_out)  # now, since the Trainer does not read beyond the length
    is_stateful = hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
    return (_StatefulSharedLoader if is_stateful else SharedLoader)(loader, lengths.steps)


class SharedLoader:
    """Stands for a loader, and gives every rank equally many of the batches that all ranks load.

    Its length is the same on every rank, so limits, schedulers and the moments of validation are too. All other
    attributes are the loader's own.
    """

    _is_new: bool

    def __init__(self, loader: Any, length: int | None) -> None:
        vars(self).update(_loader=loader, _length=length, _exchange=Exchange("surplus"), _is_new=True)

    def __getattr__(self, name: str) -> Any:
        if "_loader" not in vars(self):  # while it is unpickled
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            super().__setattr__(name, value)
        else:
            setattr(self._loader, name, value)

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("The loader has no length.")
        return int(self._length)

    def __iter__(self) -> Iterator[Any]:
        return self._read(surplus.SharedEpoch(iter(self._loader), self._exchange))

    def _read(self, epoch: surplus.SharedEpoch) -> Iterator[Any]:
        is_new, self._is_new = self._is_new, False
        yield from epoch
        if is_new and epoch.left_out and not epoch.steps:
            surplus.refuse_too_few(epoch.left_out)


class _StatefulSharedLoader(SharedLoader):
    """Also saves a position that holds for every rank.

    A checkpoint keeps only the state of rank 0, which says nothing of the others once a rank has run out. From then
    on, the state is the loader's at the start of the epoch, with the number of steps to read past.
    """

    _steps_to_skip: int

    def __init__(self, loader: Any, length: int | None) -> None:
        super().__init__(loader, length)
        vars(self).update(_position=None, _steps_to_skip=0)

    def _read(self, epoch: surplus.SharedEpoch) -> Iterator[Any]:
        at_start = copy.deepcopy(self._loader.state_dict())
        skipped, self._steps_to_skip = self._steps_to_skip, 0
        epoch.skip(skipped)
        for batch in super()._read(epoch):
            self._position = {"at_start": at_start, "shared_steps": epoch.steps} if epoch.has_parted else None
            yield batch
        self._position = None

    def __iter__(self) -> Iterator[Any]:
        if not self._steps_to_skip:
            self._position = None
        return super().__iter__()

    def state_dict(self) -> Any:
        return self._position or self._loader.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self._is_new = False
        if isinstance(state, dict) and "shared_steps" in state:
            self._position, self._steps_to_skip, state = state, state["shared_steps"], state["at_start"]
        self._loader.load_state_dict(state)


class LoopReader:
    """Reads a loader for a hand-written loop, which does not say whether it trains or evaluates.

    A batch is read together with the other ranks if the loop has trained since the one before, and the epoch is known
    to train. That is so for the epoch that gave the last batch which the loop still held as it trained. The loaders
    of the other batches that it held may be zipped with that one, or be read by one rank alone, so the ranks compare
    them. All other batches are this rank's own, so an evaluation loses none.

    Args:
        training_calls: Gives a number that grows with each backward pass and optimizer step of this rank.
        needs_all_ranks: Each step is a collective, as it is with sharded weights.
    """

    _numbers: ClassVar[Iterator[int]] = itertools.count()

    def __init__(self, loader: Any, training_calls: Callable[[], int], *, needs_all_ranks: bool) -> None:
        self._loader, self._training_calls, self._needs_all_ranks = loader, training_calls, needs_all_ranks
        self._exchange = _LoopExchange("surplus")
        self._steps: int | None = None  # of an epoch, once it is known that the loader trains
        self._has_given_own_length = False
        self.number = next(self._numbers)
        self.is_zipped = False  # with a loader that trains, on all ranks

    def __len__(self) -> int:
        if self._steps is not None:
            return self._steps
        length = len(self._loader)
        self._has_given_own_length = True
        return length

    @property
    def true_length(self) -> float | None:
        return true_length(self._loader)

    def read(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Go through one epoch of this rank's `batches`."""
        epoch, lengths = surplus.SharedEpoch(batches, self._exchange), None
        role, calls_at_start = _Role(self.number, self._exchange), self._training_calls()
        if (batch := next(batches, _END)) is _END:
            self._refuse_empty_training()
        while batch is not _END:
            use = _Use(role, self._training_calls())
            try:
                yield batch
            finally:
                use.end(self._training_calls())
            leader = use.leader
            if leader is role or (leader is not None and self.is_zipped):
                role.begin_training()
            trains = leader is not None and role.trains
            gathers_weights = self._needs_all_ranks and use.has_made_collective
            if lengths is None and (trains or gathers_weights):
                lengths = Lengths(self._loader, self._exchange)
                if trains:
                    self._take_length(lengths)
            if lengths is None or lengths.are_equal:
                batch = next(batches, _END)
            elif trains or epoch.has_parted:
                batch = next(epoch, _END)
            else:
                batch = next(batches, _END)
                if gathers_weights and len(set(present := self._exchange.gather(batch is not _END))) > 1:
                    unequal.refuse_sharded(f"Rank {present.index(False)} has run out of batches before the others")
            if leader is not None and not trains and not leader.trains:
                leader.read_beside[self] = batch is not _END
                if batch is _END and use.calls == calls_at_start:  # a `zip` ends here, and never asks the leader
                    leader.begin_training()

    def _take_length(self, lengths: Lengths) -> None:
        if len(set(lengths.stated)) > 1:
            if any(self._exchange.gather(self._has_given_own_length)):
                raise MisconfigurationException(
                    f"The ranks train on {list(lengths.stated)} batches, and the script has taken the loader's `len`,"
                    f" so a schedule built from that would differ between them. {surplus.REMEDY}"
                )
            self._steps = lengths.steps

    def _refuse_empty_training(self) -> None:
        """Refuse an empty loader that seems to be for training. This rank would make no step to share batches in."""
        may_be_resumed = hasattr(self._loader, "load_state_dict") and sized_len(self._loader) != 0
        is_empty_on_all_ranks = isinstance(self._loader, StaticLoader)
        if torch.is_grad_enabled() and not (self._training_calls() or may_be_resumed or is_empty_on_all_ranks):
            raise MisconfigurationException(
                f"Rank {dist.get_rank()} has no batches, and each training step needs all ranks. Split the data into"
                " at least as many parts as there are ranks. If this loader does not train, read it within"
                " `torch.no_grad()`."
            )


class _Role:
    """Notes whether one epoch of a loader trains, and finds the loaders that are zipped with it."""

    def __init__(self, number: int, exchange: Exchange) -> None:
        self.trains = False
        self.read_beside: dict[LoopReader, bool] = {}  # those asked again after its first step, and if they had a batch
        self._number, self._exchange = number, exchange

    def begin_training(self) -> None:
        """Agree with the other ranks on the loaders that all of them read beside this one, unless that is done."""
        if self.trains:
            return
        self.trains = True
        # The numbers are relative, since one rank may have set up a loader alone.
        readers = {str(reader.number - self._number): reader for reader in self.read_beside}
        own = {key: [self.read_beside[reader], reader.true_length] for key, reader in readers.items()}
        self.read_beside.clear()  # this object may outlive the loop, and must keep no loader's workers alive
        of_ranks = self._exchange.gather(own)
        for key in set(readers).intersection(*of_ranks):
            present, lengths = zip(*(of_rank[key] for of_rank in of_ranks), strict=True)
            if len(set(present)) > 1:
                raise MisconfigurationException(
                    f"The loop trains on several loaders, and rank {present.index(False)} has run out of one after the"
                    f" first step, before its batches could be shared. {surplus.REMEDY}"
                )
            readers[key].is_zipped = None in lengths or len(set(lengths)) > 1


class _Use:
    """Notes what a loop does with one batch, until it asks the same epoch for the next or drops that epoch."""

    _latest: ClassVar["_Use | None"] = None  # of the batch that any loader of this process gave last

    def __init__(self, role: _Role, calls: int) -> None:
        self.calls = calls
        self.leader: _Role | None = None  # if the loop has trained, of the last batch that it held then
        self._role = role
        self._collectives_before, self._collectives_after = _collectives(), math.inf
        latest, _Use._latest = _Use._latest, self
        if latest is not None:
            latest._collectives_after = self._collectives_before
        self._held: list[_Role] = latest._held if latest is not None and latest.calls == calls else []
        if torch.is_grad_enabled():
            self._held.append(role)

    @property
    def has_made_collective(self) -> bool:
        """Whether the loop has made one before it took a batch from any loader."""
        return min(_collectives(), self._collectives_after) > self._collectives_before

    def end(self, calls: int) -> None:
        if calls == self.calls:
            if self._role in self._held:
                self._held.remove(self._role)
        elif torch.is_grad_enabled():
            self.leader = self._held[-1] if self._held else self._role


class _LoopExchange(Exchange):
    """Refuses ranks that are in different epochs: one then sends what opens an epoch, and another its count."""

    def gather(self, value: Any) -> list[Any]:
        values = super().gather(value)
        if len(set(map(type, values))) > 1:
            raise MisconfigurationException(
                "A rank has begun a new epoch before the others, since the ranks have unequal numbers of batches and"
                f" the loop takes several before it trains on them. {surplus.REMEDY}"
            )
        return values


def _collectives() -> int:
    """Count this rank's collectives on the card, in any group, since a mesh makes none among all ranks."""
    return sum(count for (channel, _), count in interception.made.items() if channel == "hpu")
