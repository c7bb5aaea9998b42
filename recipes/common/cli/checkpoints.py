"""Keeps one checkpoint from which a stopped run goes on as if it had never stopped."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException
from typing_extensions import override

from lightning_hpu.utilities import defer_sigterm, ends_step, find_whole, is_logging_step, replacing

from .. import migration
from ..errors import RecipeError


class LastCheckpoint(Checkpoint):
    """Saves every so many optimizer steps, after the last one, and on SIGTERM, which then ends the run.

    Lightning would answer SIGTERM between two micro-batches, whose gradients no checkpoint holds.
    """

    def __init__(self, path: Path, every_n_steps: int) -> None:
        self.path, self.every_n_steps = path, every_n_steps
        self._saved_step = 0

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self._has_sigterm = defer_sigterm(trainer)

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._saved_step = trainer.global_step

    @override
    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if not ends_step(trainer):
            return
        is_due = bool(self.every_n_steps) and trainer.global_step % self.every_n_steps == 0
        # Asking makes the hosts wait for each other, so it is done when they wait anyway.
        can_ask = trainer.world_size == 1 or is_due or is_logging_step(trainer)
        must_stop = can_ask and self._has_sigterm()
        if is_due or must_stop or is_last_step(trainer):
            self._save(trainer)
        if must_stop:
            raise SIGTERMException

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step != self._saved_step:  # stopped early, by a timer for one
            self._save(trainer)

    def _save(self, trainer: Trainer) -> None:
        with replacing(self.path, leads=trainer.is_global_zero, barrier=trainer.strategy.barrier) as partial:
            trainer.save_checkpoint(partial, weights_only=False)
        self._saved_step = trainer.global_step


def latest(path: Path) -> Path | None:
    """The whole checkpoint that `LastCheckpoint` left at `path`, wherever a kill met it."""
    return find_whole(path) or migration.previous_checkpoint(path)


def is_last_step(trainer: Trainer) -> bool:
    """In `on_train_batch_end`: whether the run ends with this batch."""
    ends_last_epoch = trainer.is_last_batch and trainer.current_epoch + 1 == trainer.max_epochs
    return ends_step(trainer) and (trainer.global_step == trainer.max_steps or ends_last_epoch)


def read_checkpoint(path: str | None) -> dict[str, Any]:
    """Empty for a sharded one, which is a folder that only its strategy reads."""
    if not (path and Path(path).is_file()):
        return {}
    try:
        return dict(torch.serialization.load(path, "cpu", weights_only=True, mmap=True))
    except (RuntimeError, OSError, pickle.UnpicklingError):
        raise RecipeError(
            f"{path} is not a recipe's checkpoint. Give a Hugging Face model as `--model.model_name_or_path`."
        ) from None


def require_intact(path: Path) -> None:
    """PyTorch writes a checksum for each tensor, and never reads it."""
    if not path.exists():
        raise RecipeError(f"{path}: there is no such checkpoint. A run keeps its own in checkpoints/last.ckpt.")
    for file in path.rglob("*.pt") if path.is_dir() else [path]:
        try:
            with zipfile.ZipFile(file) as archive:
                fault = archive.testzip() and "is damaged: a checksum is wrong"
        except (zipfile.BadZipFile, EOFError, ValueError, NotImplementedError):
            fault = "is cut short or damaged" if file.suffix == ".ckpt" or path.is_dir() else None
        if fault:
            raise RecipeError(
                f"The checkpoint {file} {fault}. Put a good copy back, or start again with `--overwrite`."
            )
