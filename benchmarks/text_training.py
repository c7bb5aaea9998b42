"""One epoch of a text recipe, or of Transformers' Trainer, timed from the first batch to the last."""

import tempfile
from collections.abc import Callable
from typing import Any

import transformers
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer

from lightning_hpu import GaudiConfig, SingleHPUStrategy

from .harness import clock
from .training import QUIET

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


class _Stopwatch(Callback, transformers.TrainerCallback):
    def __init__(self, device: str) -> None:
        self._device, self.seconds = device, 0.0

    def on_train_start(self, *_: Any, **__: Any) -> None:
        self.seconds -= clock(self._device)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.seconds += clock(self._device)

    on_train_begin = on_train_start


def recipe_seconds(module: LightningModule, data: LightningDataModule, device: str, *, bf16: bool) -> float:
    watch, strategy = _Stopwatch(device), "auto"
    if device == "hpu":
        strategy = SingleHPUStrategy(gaudi_config=GaudiConfig(use_fused_adam=True, use_fused_clip_norm=True))
    options = {"precision": "bf16-mixed" if bf16 else "32-true", "gradient_clip_val": 1.0, "limit_val_batches": 0}
    Trainer(accelerator=device, strategy=strategy, devices=1, max_epochs=1, callbacks=watch, **options, **QUIET).fit(
        module, data
    )
    return watch.seconds


def transformers_seconds(
    kind: type, arguments: type, model: Any, rows: list[Any], collate: Callable[..., Any], device: str, **options: Any
) -> float:
    """With its defaults, which are fused AdamW and clipping at 1."""
    watch = _Stopwatch(device)
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "remove_unused_columns": False}
        settings = arguments(
            folder, num_train_epochs=1, lr_scheduler_type="constant", use_cpu=device == "cpu", **quiet, **options
        )
        trainer = kind(model, settings, data_collator=collate, train_dataset=rows, callbacks=[watch])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return watch.seconds
