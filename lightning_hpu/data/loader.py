import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, IterableDataset, SequentialSampler, default_collate

from lightning_hpu._core.distributed.layout import data_rank_and_size
from lightning_hpu.data.batch import StaticBatch

_STEPS_SORTED_TOGETHER = 50


class _Unset(int):
    """The default of `seed`, which differs from a 0 that was asked for."""


_UNSET = _Unset(0)


class _Order(NamedTuple):
    """What a worker needs to assemble one batch."""

    rows: list[tuple[int, Any]]  # position, and the sample itself if it came from a stream
    size: int
    step_units: int
    step_parts: int


class StaticLoader:
    """Loads `StaticBatch`es: all of one size, equally many on every rank, with each sample in exactly one.

    The data is cut into optimizer steps first, and only then shared among micro-batches and ranks. So a step holds
    the same samples however it is split. The position is saved with checkpoints.

    Args:
        dataset: Map-style, or iterable. Every rank reads a whole iterable, which therefore must not shard itself.
        batch_size: Rows per batch on each rank.
        collate_fn: Makes `StaticBatch.data` of a list of samples. Pad with `LengthBuckets` here.
        shuffle: A new order in every epoch, from `seed`. Map-style data only.
        seed: By default, the one that rank 0 gave to `seed_everything`, or 0.
        lengths: One per sample. Samples of similar length then share a batch. Map-style data only.
        units: What each sample counts for in `StaticBatch.loss`, such as its tokens: a sequence for map-style data,
            a function of the sample for an iterable. By default, 1.
        accumulate_grad_batches: The Trainer's setting, for training.
        num_workers: Processes that fetch and collate. They never change what is loaded.
    """

    batch_sampler: Any = None  # in `predict`, Lightning's record of each batch's positions

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        *,
        collate_fn: Callable[[list[Any]], Any] = default_collate,
        shuffle: bool = False,
        seed: int = _UNSET,
        lengths: Sequence[int] | None = None,
        units: Sequence[int] | Callable[[Any], int] | None = None,
        accumulate_grad_batches: int = 1,
        num_workers: int = 0,
    ) -> None:
        self._is_stream = isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__")
        if batch_size < 1 or accumulate_grad_batches < 1:
            raise ValueError("`batch_size` and `accumulate_grad_batches` must be at least 1.")
        if self._is_stream and (shuffle or lengths is not None):
            raise ValueError("`shuffle` and `lengths` need map-style data. Order an iterable within the iterable.")
        if units is not None and callable(units) != self._is_stream:
            raise ValueError("`units` is a sequence for map-style data, and a function for an iterable.")
        for name, values in (("lengths", lengths), ("units", units)):
            if values is not None and not callable(values) and len(values) != len(dataset):
                raise ValueError(f"`{name}` has {len(values)} entries, but the data set has {len(dataset)}.")
        self.dataset, self.batch_size = dataset, batch_size
        self.collate_fn, self.shuffle = collate_fn, shuffle
        self._follows_global_seed = self._seed_may_differ = seed is _UNSET
        self._seed = int(os.environ.get("PL_GLOBAL_SEED", 0) if self._follows_global_seed else seed)
        self._lengths, self._units = lengths, units
        self.accumulate_grad_batches, self._num_workers = accumulate_grad_batches, num_workers
        self._epoch = 0
        self._given = 0  # batches of this epoch
        self._is_exhausted = False
        self._resume_at = 0
        self._is_read_ahead = self._is_stream  # by the Trainer, which does so to a loader without a length

    @property
    def sampler(self) -> Any:
        """Where Lightning looks for `set_epoch`."""
        return _Sampler(self)

    def set_epoch(self, epoch: int) -> None:
        """Call this on every rank."""
        if self.shuffle and self._seed_may_differ and dist.is_initialized() and dist.get_world_size() > 1:
            seeds = [self._seed]
            dist.broadcast_object_list(seeds, 0)  # all ranks must cut the same order
            self._seed, self._seed_may_differ = seeds[0], False
        if epoch != self._epoch:
            self._epoch, self._given, self._resume_at = epoch, 0, 0

    def __len__(self) -> int:
        if self._is_stream:
            raise TypeError("An iterable data set has no length.")
        return -(-len(self.dataset) // self._step_size()) * self.accumulate_grad_batches

    def __iter__(self) -> Iterator[StaticBatch]:
        self._given, self._resume_at, self._is_exhausted = self._resume_at, 0, False
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(self._epoch)
        batches: Iterable[StaticBatch] = DataLoader(
            _Assembler(None if self._is_stream else self.dataset, self.collate_fn),
            sampler=itertools.islice(self._orders(), self._given, None),
            batch_size=None,
            collate_fn=_unchanged,
            num_workers=self._num_workers,
            generator=torch.Generator().manual_seed(self._seed + self._epoch),  # leaves the global state alone
        )
        if self.batch_sampler is not None:
            self.batch_sampler.seen_batch_indices = []
        for batch in batches:
            self._given += 1
            if self.batch_sampler is not None:
                self.batch_sampler.seen_batch_indices.append(batch.positions[: batch.size].tolist())
            yield batch
        self._is_exhausted = True

    def next_epoch(self) -> Iterator[StaticBatch]:
        """For a loop without a Trainer: each call gives a new epoch, or the rest of one whose position was loaded."""
        self._is_read_ahead = False
        was_broken_off = self._given > self._resume_at
        self.set_epoch(self._epoch + was_broken_off)
        yield from self
        self.set_epoch(self._epoch + 1)
        self._is_exhausted = False

    def state_dict(self) -> dict[str, int]:
        ahead = self._is_read_ahead and self._given and not self._is_exhausted
        if self._is_stream and self._is_exhausted:
            return {"epoch": self._epoch + 1, "batches": 0, "seed": self._seed, **self._layout()}
        return {"epoch": self._epoch, "batches": self._given - ahead, "seed": self._seed, **self._layout()}

    def load_state_dict(self, state: dict[str, int]) -> None:
        state = {"seed": 0, **state}  # a position of format 1 has none, and its order was cut with 0
        if state["batches"] and (changed := {k: state[k] for k, now in self._layout().items() if state[k] != now}):
            raise ValueError(
                f"The checkpoint stopped within an epoch that was cut with {changed}, and now it is {self._layout()}:"
                " samples would be skipped or repeated. Resume with the same settings and data."
            )
        self._epoch, self._given, self._resume_at = state["epoch"], state["batches"], state["batches"]
        if self._follows_global_seed:
            self._seed, self._seed_may_differ = state["seed"], False

    def _layout(self) -> dict[str, int]:
        return {
            "samples": -1 if self._is_stream else len(self.dataset),
            "samples_per_step": self._step_size(),
            "accumulate_grad_batches": self.accumulate_grad_batches,
        }

    def _step_size(self) -> int:
        return self.batch_size * self.accumulate_grad_batches * data_rank_and_size()[1]

    def _orders(self) -> Iterator[_Order]:
        rank, ranks = data_rank_and_size()
        parts = ranks * self.accumulate_grad_batches
        for step in self._stream_steps() if self._is_stream else self._indexed_steps():
            units = sum(self._units_of(*row) for row in step)
            for part in range(rank, parts, ranks):
                real = step[part * self.batch_size : (part + 1) * self.batch_size]
                filler = [(real or step)[-1]] * (self.batch_size - len(real))
                yield _Order(real + filler, len(real), units, parts)

    def _units_of(self, position: int, sample: Any) -> int:
        if self._units is None:
            return 1
        return int(self._units(sample) if callable(self._units) else self._units[position])

    def _stream_steps(self) -> Iterator[list[tuple[int, Any]]]:
        rows = enumerate(self.dataset)
        while step := list(itertools.islice(rows, self._step_size())):
            yield step

    def _indexed_steps(self) -> Iterator[list[tuple[int, Any]]]:
        size, count = self._step_size(), len(self.dataset)
        generator = torch.Generator().manual_seed(self._seed * 1_000_003 + self._epoch)
        order = torch.randperm(count, generator=generator) if self.shuffle else torch.arange(count)
        starts: Iterable[int] = range(0, count, size)
        if self._lengths is not None and count:
            # Sorting a shuffled order in pools keeps the batches different from epoch to epoch.
            lengths = torch.as_tensor(self._lengths)
            pools = order.split(size * _STEPS_SORTED_TOGETHER if self.shuffle else count)
            order = torch.cat([pool[lengths[pool].argsort(descending=True, stable=True)] for pool in pools])
            if self.shuffle:
                starts = (torch.randperm(-(-count // size), generator=generator) * size).tolist()
        for start in starts:
            yield [(position, None) for position in order[start : start + size].tolist()]


class _Sampler(SequentialSampler):
    """For `overfit_batches`, Lightning rebuilds any loader whose sampler is of another class."""

    def __init__(self, loader: StaticLoader) -> None:
        super().__init__(loader.dataset)
        self.set_epoch = loader.set_epoch


class _Assembler(Dataset[StaticBatch]):
    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any]) -> None:
        self._dataset, self._collate = dataset, collate

    def __getitem__(self, order: _Order) -> StaticBatch:
        samples = [sample if self._dataset is None else self._dataset[position] for position, sample in order.rows]
        positions = [position if row < order.size else -1 for row, (position, _) in enumerate(order.rows)]
        return StaticBatch(
            self._collate(samples),
            torch.tensor(positions),
            order.size,
            torch.tensor(order.step_units),
            order.step_parts,
        )


def _unchanged(batch: Any) -> Any:
    return batch
