"""Reads training loaders through a `SharedEpoch`, where the ranks' shares may be unequal."""

import copy
import math
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from lightning.fabric.utilities.data import sized_len
from lightning.fabric.utilities.exceptions import MisconfigurationException
from torch.utils.data import IterableDataset

from lightning_hpu._core.distributed import interception, surplus, unequal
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
    if lengths.steps == 0 and any(lengths.stated):
        surplus.refuse_too_few(sum(lengths.stated))
    if lengths.are_sure and (left_out := sum(lengths.stated) % dist.get_world_size()):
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

    A batch is read together with the other ranks if the loop has trained on the one before, which means before it took
    a batch from any other loader. Other batches are this rank's own, so an evaluation loses none, and one rank may
    read a loader alone.

    Args:
        training_calls: Gives the number of backward passes and optimizer steps that this rank has made.
        needs_all_ranks: Each step is a collective, as it is with sharded weights.
    """

    _latest: ClassVar["_Use | None"] = None  # of the batch that any loader of this process gave last

    def __init__(self, loader: Any, training_calls: Callable[[], int], *, needs_all_ranks: bool) -> None:
        self._loader, self._training_calls, self._needs_all_ranks = loader, training_calls, needs_all_ranks
        self._exchange = _LoopExchange("surplus")
        self._steps: int | None = None  # of an epoch, once it is known that the loader trains
        self._has_given_own_length = False

    def __len__(self) -> int:
        if self._steps is not None:
            return self._steps
        length = len(self._loader)
        self._has_given_own_length = True
        return length

    def read(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Go through one epoch of this rank's `batches`."""
        epoch, lengths = surplus.SharedEpoch(batches, self._exchange), None
        if (batch := next(batches, _END)) is _END:
            self._refuse_empty_training()
        while batch is not _END:
            if LoopReader._latest is not None:
                LoopReader._latest.end()
            use = LoopReader._latest = _Use(self._training_calls)
            yield batch
            use.end()
            trains = use.has_trained and torch.is_grad_enabled()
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


class _Use:
    """Notes what a loop does with one batch, until it takes the next."""

    def __init__(self, training_calls: Callable[[], int]) -> None:
        self.has_trained = self.has_made_collective = False
        self._training_calls: Callable[[], int] | None = training_calls
        self._before = training_calls(), _collectives()

    def end(self) -> None:
        if self._training_calls is not None:
            self.has_trained = self._training_calls() > self._before[0]
            self.has_made_collective = _collectives() > self._before[1]
            self._training_calls = None


class _LoopExchange(Exchange):
    """Refuses ranks that are in different epochs: one then sends its lengths, and another its count of batches."""

    def gather(self, value: Any) -> list[Any]:
        values = super().gather(value)
        if len(set(map(type, values))) > 1:
            raise MisconfigurationException(
                "A rank has begun a new epoch before the others, since the ranks have unequal numbers of batches and"
                f" the loop takes several before it trains on them. {surplus.REMEDY}"
            )
        return values


def _collectives() -> int:
    return interception.made["hpu", tuple(range(dist.get_world_size()))]
