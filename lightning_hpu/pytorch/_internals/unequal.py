"""Connects Lightning's loops to the handling of unequal data."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch.distributed as dist
from torch.utils.data import IterableDataset

from lightning_hpu._core.distributed import unequal
from lightning_hpu._core.distributed.store import Exchange
from lightning_hpu._core.patching import replaced
from lightning_hpu.data import StaticLoader

from .._lightning import ResultMetric, Sync, sized_len


@contextmanager
def keeping_ranks_together(trainer: Any) -> Iterator[None]:
    exchange = Exchange("batches")
    with ExitStack() as stack:
        if trainer.world_size > 1:
            _Training(trainer, exchange).attach(stack)
            epochs = trainer.fit_loop.epoch_loop
            for loop in (epochs.val_loop, trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
                _Evaluating(loop, exchange).attach(stack)
        yield


def _length(loader: Any) -> float | None:
    """None if only reading can tell. Iterable data that shards itself often gives the length of the whole."""
    length = sized_len(loader)
    if isinstance(loader, StaticLoader):  # all ranks get equally many
        return math.inf if length is None else length
    return None if isinstance(getattr(loader, "dataset", loader), IterableDataset) else length


class _Training:
    def __init__(self, trainer: Any, exchange: Exchange) -> None:
        self._trainer, self._loop, self._exchange = trainer, trainer.fit_loop, exchange

    def attach(self, stack: ExitStack) -> None:
        stack.enter_context(replaced(self._loop, "setup_data", self._setup_data))
        stack.enter_context(replaced(self._loop.epoch_loop, "on_run_start", self._start_epoch))

    def _setup_data(self, stock: Callable[[], None]) -> None:
        """Lengths are made equal this early because schedulers are built from them."""
        loop, trainer, before = self._loop, self._trainer, self._loop._data_fetcher
        stock()
        if loop._data_fetcher is before:
            return
        counts = self._exchange.gather(loop.max_batches)
        shortest = min(counts)
        if shortest == max(counts) or math.inf in counts:
            return
        if shortest == 0:
            unequal.refuse_empty_rank(counts.index(0))
        unequal.report_left([count - shortest for count in counts])
        loop._combined_loader.limits = [min(limit, shortest) for limit in loop._combined_loader.limits]
        loop.max_batches = loop._data_fetcher.length = shortest
        if isinstance(trainer.val_check_interval, float) and trainer.val_check_batch is not None:
            trainer.val_check_batch = max(1, int(shortest * trainer.val_check_interval))

    def _start_epoch(self, stock: Callable[[Any], None], fetcher: Any) -> None:
        stock(fetcher)
        if None not in map(_length, fetcher.combined_loader.flattened):
            return
        prefetched = getattr(fetcher, "batches", [])
        is_new_epoch = self._loop.epoch_loop.batch_progress.current.ready == 0
        own = itertools.chain(prefetched, iter(fetcher.iterator.__next__, None))  # its own `__iter__` starts again
        fetcher.iterator = unequal.until_shortest(own, self._exchange, is_new_epoch=is_new_epoch)
        if fetcher.length is None and hasattr(fetcher, "batches"):
            fetcher.batches = list(itertools.islice(fetcher.iterator, 1))
            fetcher.done = not fetcher.batches


class _Evaluating:
    def __init__(self, loop: Any, exchange: Exchange) -> None:
        self._loop, self._exchange = loop, exchange
        self._is_predicting = loop is loop.trainer.predict_loop
        self._counts: list[Any] = []
        self._evaluation: Any = None

    def attach(self, stack: ExitStack) -> None:
        step = "_predict_step" if self._is_predicting else "_evaluation_step"
        hooks: dict[str, Any] = {
            "setup_data": self._setup_data,
            "on_run_start": self._start,
            step: self._step,
            "on_run_end": self._end,
        }
        if not self._is_predicting:  # it reduces the metrics, at moments that depend on this rank's own batches
            hooks["_store_dataloader_outputs"] = lambda _: None
        for name, hook in hooks.items():
            stack.enter_context(replaced(self._loop, name, hook))
        stack.callback(lambda: self._evaluation and self._evaluation.release())

    def _setup_data(self, stock: Callable[[], None]) -> None:
        stock()
        loop, combined = self._loop, self._loop._combined_loader
        if combined is None:
            return
        lengths = [_length(loader) for loader in combined.flattened]
        pairs = zip(lengths, loop.max_batches, strict=False)
        own = [None if length is None else min(length, limit) for length, limit in pairs]
        of_ranks = self._exchange.gather(own)
        self._counts = list(zip(*of_ranks, strict=False))
        if combined._mode != "sequential":  # the loaders are read side by side, as one
            are_equal = None not in own and all(counts == own for counts in of_ranks)
            self._counts = [[math.inf if are_equal else None]]
        if loop.skip and any(map(any, of_ranks)):  # this rank has no batch, but the others count on its hooks
            limits = loop.max_batches if self._is_predicting else loop._max_batches
            limits[:] = [1] * len(limits)

    def _start(self, stock: Callable[[], None]) -> None:
        strategy = self._loop.trainer.strategy
        self._evaluation = unequal.Evaluation(
            self._counts,
            self._exchange,
            strategy.root_device.type,
            needs_all_ranks=getattr(strategy, "shards_weights", False),
            after_loader=self._store_metrics,
        )
        stock()
        if self._loop.trainer.state.fn == "fit":
            strategy.share_buffers()  # after the hooks, which may have swapped averaged ones in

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
    """A rank without batches has logged nothing, yet must join in reducing what the others have logged."""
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
