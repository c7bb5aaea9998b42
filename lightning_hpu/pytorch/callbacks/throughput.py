import math
from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch
from typing_extensions import override

from lightning_hpu._core import bridge
from lightning_hpu._core.batches import batch_size
from lightning_hpu.data import StaticBatch
from lightning_hpu.diagnostics import cards

from .._internals import is_logging_step, log_numbers
from .._lightning import Callback, LightningModule, Trainer
from ._flops import BatchFlops


class ThroughputMeter(Callback):
    """Real samples per second over all ranks, in training or prediction, on any device.

    Warm-up steps, filler and validation are left out. A run that ends within its warm-up has no rate.

    Args:
        warmup_steps: The optimizer steps, or predicted batches, before the clock starts.
        count_samples: A batch's real samples. By default `StaticBatch.size`, or else its outermost tensor's length.
        unit: What `count_samples` counts. With `"tokens"` the rate is called `tokens_per_second`.

    Attributes:
        summary: `samples_per_second`, `warmup_seconds` and, on an HPU, `compilations` and `compile_seconds`, as of
            the last logging step or the end of the run. On a card whose peak for the precision is published, it also
            has `flops_per_second` of one card, and `share_of_peak_flops`. The FLOPs are the module's `flops_per_batch`,
            or else those that are counted in the first training batch.
    """

    def __init__(
        self, warmup_steps: int = 5, count_samples: Callable[[Any], int] | None = None, *, unit: str = "samples"
    ) -> None:
        if warmup_steps < 0:
            raise ValueError(f"`warmup_steps` cannot be negative, but is {warmup_steps}.")
        self.warmup_steps, self.unit = warmup_steps, unit
        self.summary: dict[str, float] = {}
        self._count_samples = count_samples or _real_samples
        self._batch_flops = BatchFlops()

    def _start(self, trainer: Trainer, batches_per_step: int) -> None:
        self.summary = {}
        self._warmup_left = self.warmup_steps * batches_per_step
        self._samples, self._seconds, self._flops = 0, 0.0, 0.0
        is_on_card = trainer.strategy.root_device.type == "hpu"
        self._peak = cards.peak_flops(cards.product_type(trainer.precision)) if is_on_card else None
        self._batch_flops = BatchFlops()
        self._since: float | None = _now(trainer)

    def _pause(self, trainer: Trainer) -> None:
        if self._since is not None:
            self._seconds += _now(trainer) - self._since
            self._since = None

    def _count(self, trainer: Trainer, batch: Any) -> None:
        if not self._warmup_left:
            self._samples += self._count_samples(batch)
            if self._peak:
                self._flops += self._batch_flops.of(batch, trainer.lightning_module)
            return
        self._warmup_left -= 1
        if not self._warmup_left:
            self._pause(trainer)
            self.summary["warmup_seconds"] = self._seconds
            self._seconds, self._since = 0.0, perf_counter()

    def _summarise(self, trainer: Trainer) -> None:
        self._pause(trainer)
        if self._warmup_left:
            self.summary["warmup_seconds"] = self._seconds
        device = trainer.strategy.root_device
        if samples := int(trainer.strategy.reduce(torch.tensor(self._samples, device=device), reduce_op="sum")):
            self.summary[f"{self.unit}_per_second"] = samples / self._seconds
        if samples and self._peak:
            flops = float(trainer.strategy.reduce(torch.tensor(self._flops, device=device), reduce_op="sum"))
            if flops and math.isfinite(flops):
                rate = self.summary["flops_per_second"] = flops / trainer.world_size / self._seconds
                self.summary["share_of_peak_flops"] = rate / self._peak
        if device.type == "hpu":
            self.summary["compilations"], self.summary["compile_seconds"] = bridge.compilations()
        self._since = perf_counter()

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start(trainer, trainer.accumulate_grad_batches)

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._peak:
            self._batch_flops.start_batch(trainer, batch)

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._batch_flops.end_batch()

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._batch_flops.end_batch()
        self._count(trainer, batch)
        if is_logging_step(trainer):
            self._summarise(trainer)
            log_numbers(trainer, self.summary)

    @override
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if _is_within_training(trainer):
            self._pause(trainer)

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if _is_within_training(trainer):
            self._since = _now(trainer)

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._batch_flops.end_batch()  # a batch-start hook can end the epoch
        self._summarise(trainer)

    @override
    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start(trainer, 1)

    @override
    def on_predict_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, *_: Any, **__: Any
    ) -> None:
        self._count(trainer, batch)

    @override
    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._summarise(trainer)


def _is_within_training(trainer: Trainer) -> bool:
    return trainer.state.fn == "fit" and not trainer.sanity_checking


def _real_samples(batch: Any) -> int:
    if (size := batch.size if isinstance(batch, StaticBatch) else batch_size(batch)) is None:
        raise ValueError(
            f"The batch, a {type(batch).__name__}, has no tensor. Give `ThroughputMeter` a `count_samples`."
        )
    return size


def _now(trainer: Trainer) -> float:
    """The time at which the device has caught up with the host."""
    kind = trainer.strategy.root_device.type
    (bridge.hpu() if kind == "hpu" else torch.get_device_module(kind)).synchronize()
    return perf_counter()
