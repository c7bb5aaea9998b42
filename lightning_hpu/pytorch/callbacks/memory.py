from typing import Any

from typing_extensions import override

from lightning_hpu._core import bridge

from .._internals import is_logging_step, log_numbers
from .._lightning import Callback, LightningModule, MisconfigurationException, Trainer

_KEYS = {"memory_current_gb": "InUse", "memory_peak_gb": "MaxInUse", "memory_total_gb": "Limit"}


class MemoryMonitor(Callback):
    """Logs the card's current, peak and total memory, in GB of 2**30 bytes, at every logging step."""

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        require_hpu(self, trainer)
        if not trainer.loggers:
            raise MisconfigurationException("MemoryMonitor writes to the Trainer's logger, and there is none.")

    @override
    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if is_logging_step(trainer):
            stats = bridge.hpu().memory_stats()
            log_numbers(trainer, {name: stats[key] / 2**30 for name, key in _KEYS.items()})


def require_hpu(callback: Callback, trainer: Trainer) -> None:
    if (device := trainer.strategy.root_device).type != "hpu":
        raise MisconfigurationException(f"{type(callback).__name__} watches an HPU, but the Trainer runs on {device}.")
