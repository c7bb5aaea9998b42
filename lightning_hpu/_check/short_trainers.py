"""Makes every Trainer of the checked script a short, watched run on one card that keeps nothing."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.strategies import StrategyRegistry
from typing_extensions import override

from lightning_hpu._core.patching import replace
from lightning_hpu.diagnostics.report import Finding, Report
from lightning_hpu.pytorch.accelerator import HPUAccelerator
from lightning_hpu.pytorch.callbacks import GaudiCheck
from lightning_hpu.pytorch.strategies.card_hooks import CardHooks

_EVALUATION_LIMITS = ("limit_val_batches", "limit_test_batches", "limit_predict_batches")


class ShortTrainers:
    """`add_finding(kind, message, cure)` gets the Trainer arguments that would fail on a card, and were replaced."""

    def __init__(self, report: Report, steps: int, scratch: Path, add_finding: Callable[[str, str, str], None]) -> None:
        self._report, self._steps, self._scratch, self._add_finding = report, steps, scratch, add_finding

    def install(self) -> None:
        """This lasts until the process ends."""
        replace(Trainer, "__init__", self._build)
        replace(ModelCheckpoint, "setup", self._redirect_checkpoints)
        os.environ["WANDB_MODE"] = "disabled"

    def _build(self, stock: Callable[..., None], trainer: Trainer, **given: Any) -> None:
        options = given | self._on_a_card(given) | self._in_one_process(given)
        options["default_root_dir"] = self._scratch
        if given.get("logger") is not False and not given.get("barebones"):
            options["logger"] = _ScratchLogger(self._scratch)
        stock(trainer, **options)
        for name in _EVALUATION_LIMITS:
            limit = getattr(trainer, name)
            setattr(trainer, name, min(limit, self._steps) if isinstance(limit, int) or not limit else self._steps)
        check = _StoppingCheck(self._steps)
        check.report = self._report
        trainer.callbacks.insert(0, check)  # type: ignore[attr-defined]

    def _on_a_card(self, given: dict[str, Any]) -> dict[str, Any]:
        changes: dict[str, Any] = {}
        accelerator, strategy = given.get("accelerator", "auto"), given.get("strategy", "auto")
        if accelerator not in ("auto", "hpu") and not isinstance(accelerator, HPUAccelerator):
            changes["accelerator"] = "hpu"
            asked = f"The Trainer asks for the accelerator {_name(accelerator)}"
            if "cpu" in _name(accelerator).lower():
                self._report.note(f'{asked}. It was checked as it would run with `accelerator="hpu"`.')
            else:
                self._add_finding(
                    "cuda", f"{asked}, which a Gaudi host lacks.", 'Pass `accelerator="hpu"` or `"auto"`.'
                )
        if not _drives_a_card(strategy):
            changes["strategy"] = "auto"
            cure = 'Name it, as in `strategy="ddp"`, or use its counterpart in `lightning_hpu`.'
            self._add_finding("cuda", f"The strategy {_name(strategy)} cannot drive a card.", cure)
        if str(given.get("precision")).startswith("64"):
            changes["precision"] = "32-true"
            self._add_finding("float64", "A card has no float64 arithmetic.", 'Pass `precision="32-true"`.')
        return changes

    def _in_one_process(self, given: dict[str, Any]) -> dict[str, Any]:
        devices, strategy = given.get("devices", "auto"), given.get("strategy")
        if getattr(strategy, "parallel_devices", None):
            devices = len(strategy.parallel_devices)  # type: ignore[union-attr]
            strategy.parallel_devices = strategy.parallel_devices[:1]  # type: ignore[union-attr]
        if str(devices) not in ("auto", "1", "[0]") or given.get("num_nodes", 1) > 1:
            self._report.note("One rank was checked. Collectives were not, and memory is that of an unsharded model.")
        return {"devices": 1, "num_nodes": 1}

    def _redirect_checkpoints(self, stock: Callable[..., None], callback: Any, *args: Any, **kwargs: Any) -> None:
        callback.dirpath = str(self._scratch / "checkpoints" / str(id(callback)))
        stock(callback, *args, **kwargs)


class _StoppingCheck(GaudiCheck):
    @override
    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        if self._analyses["training"].steps >= self._limit(trainer, "training"):
            trainer.fit_loop.min_epochs = trainer.fit_loop.epoch_loop.min_steps = None
            trainer.check_val_every_n_epoch = trainer.check_val_every_n_epoch and 1  # so that validation is seen
            trainer.should_stop = True

    @override
    def _note_error(self, finding: Finding) -> None:
        """The script may catch it."""

    @override
    def _announce(self, trainer: Trainer) -> None:
        """The command prints the report, once."""


class _ScratchLogger(DummyLogger):
    """Takes any call, as the user's logger might, and sends nothing anywhere."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = str(folder)

    @property
    @override
    def save_dir(self) -> str:
        return self._folder

    root_dir = log_dir = save_dir


def _drives_a_card(strategy: Any) -> bool:
    if not isinstance(strategy, str):
        return isinstance(strategy, CardHooks)
    # An unknown name is left for Lightning to refuse.
    return strategy not in StrategyRegistry or strategy.startswith("hpu_") or f"hpu_{strategy}" in StrategyRegistry


def _name(choice: Any) -> str:
    return repr(choice) if isinstance(choice, str) else type(choice).__name__
