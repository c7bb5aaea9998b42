"""Connects the Trainer to the handling of unequal data. Its loops stay as they are where the data is equal."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch.distributed as dist
from torch.utils.data import IterableDataset

from lightning_hpu._core.distributed import loaders, unequal
from lightning_hpu._core.distributed.store import Exchange
from lightning_hpu._core.patching import replaced

from .._lightning import ResultMetric, Sync


@contextmanager
def keeping_ranks_together(trainer: Any) -> Iterator[None]:
    """Compare the ranks' lengths of each loader that the Trainer prepares, and step in where they may differ."""
    exchange = Exchange("batches")
    attached: set[Any] = set()

    def prepare(stock: Callable[..., Any], loader: Any, shuffle: bool, mode: Any) -> Any:
        loader = stock(loader, shuffle, mode)
        if mode == "train":
            return loaders.for_training(loader, exchange)
        lengths = loaders.Lengths(loader, exchange)
        if lengths.are_equal:
            return loader
        loop = trainer.fit_loop.epoch_loop.val_loop if trainer.state.fn == "fit" else trainer._active_loop
        if loop not in attached:
            attached.add(loop)
            _Evaluating(loop, exchange).attach(stack)
        is_empty_alone = any(lengths.stated) and not lengths.stated[trainer.global_rank]
        return _NoBatches(max(lengths.stated)) if is_empty_alone else loader

    with ExitStack() as stack:
        if trainer.world_size > 1:
            stack.enter_context(replaced(trainer._data_connector, "_prepare_dataloader", prepare))
        yield


class _NoBatches(IterableDataset[Any]):
    """Stands for an empty loader, whose length would make Lightning skip the hooks that the other ranks count on."""

    def __init__(self, stated_length: int) -> None:
        self._stated_length = stated_length

    def __len__(self) -> int:
        return self._stated_length

    def __iter__(self) -> Iterator[Any]:
        return iter(())


class _Evaluating:
    """Has one of the Trainer's loops for validation, testing or prediction report to an `Evaluation`."""

    def __init__(self, loop: Any, exchange: Exchange) -> None:
        self._loop, self._exchange = loop, exchange
        self._is_predicting = loop is loop.trainer.predict_loop
        self._counts: list[Any] = []
        self._evaluation: Any = None

    def attach(self, stack: ExitStack) -> None:
        step = "_predict_step" if self._is_predicting else "_evaluation_step"
        hooks: dict[str, Any] = {"on_run_start": self._start, step: self._step, "on_run_end": self._end}
        if not self._is_predicting:  # it reduces the metrics, at moments that depend on this rank's own batches
            hooks["_store_dataloader_outputs"] = lambda _: None
        for name, hook in hooks.items():
            stack.enter_context(replaced(self._loop, name, hook))
        stack.callback(lambda: self._evaluation and self._evaluation.release())

    def _count_batches(self) -> list[Any]:
        """List every rank's number of batches, for each loader."""
        combined = self._loop._combined_loader
        pairs = zip(map(loaders.true_length, combined.flattened), self._loop.max_batches, strict=True)
        own = [None if length is None else min(length, limit) for length, limit in pairs]
        of_ranks = self._exchange.gather(own)
        if combined._mode == "sequential":
            return list(zip(*of_ranks, strict=True))
        are_equal = None not in own and all(counts == own for counts in of_ranks)
        return [[math.inf if are_equal else None]]  # the loaders are read side by side, as one

    def _start(self, stock: Callable[[], None]) -> None:
        strategy = self._loop.trainer.strategy
        self._counts = self._count_batches()
        self._evaluation = unequal.Evaluation(
            self._counts,
            self._exchange,
            strategy.root_device.type,
            needs_all_ranks=strategy.parallelism.shards_weights,
            after_loader=self._store_metrics,
        )
        stock()
        strategy.share_buffers_if_due()  # a rank without batches makes no step

    def _step(self, stock: Callable[..., None], batch: Any, batch_idx: int, dataloader_idx: int, *rest: Any) -> None:
        self._evaluation.before_step(dataloader_idx)
        stock(batch, batch_idx, dataloader_idx, *rest)

    def _end(self, stock: Callable[[], Any]) -> Any:
        self._evaluation.finish()
        return stock()

    def _store_metrics(self, loader: int, had_batch: list[bool]) -> None:
        loop = self._loop
        if self._is_predicting or (loader and not any(had_batch)):
            return
        if not all(had_batch):
            loop._results.dataloader_idx = loader if len(self._counts) > 1 else None
            _add_missing_metrics(loop)
        type(loop)._store_dataloader_outputs(loop)


def _add_missing_metrics(loop: Any) -> None:
    """Add an empty metric for each that only other ranks have logged, since all ranks must join in reducing it."""
    trainer, results = loop.trainer, loop._results
    own = {
        key: (dataclasses.replace(metric.meta, _sync=None), metric.is_tensor)
        for key, metric in results.items()
        if not metric.has_reset and metric.meta.on_epoch and (metric.meta.sync.should or not metric.is_tensor)
        if not metric.meta.sync.rank_zero_only
    }
    of_ranks: list[Any] = [None] * trainer.world_size
    dist.all_gather_object(of_ranks, own)
    logged = {key: description for described in of_ranks for key, description in described.items()}
    for key, (meta, is_tensor) in logged.items():
        if key in own:
            results[key] = results.pop(key)  # all ranks must reduce in one order
            continue
        results.pop(key, None)
        meta.sync = Sync(fn=trainer.strategy.reduce, _should=is_tensor)
        metric = results[key] = ResultMetric(meta, is_tensor).to(trainer.strategy.root_device)
        metric._update_count = 1  # or it warns
        if not is_tensor:
            metric.value = trainer.lightning_module.get_submodule(meta.metric_attribute)
