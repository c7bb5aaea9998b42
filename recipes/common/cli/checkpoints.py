"""Keeps one checkpoint from which a stopped run goes on as if it had never stopped."""

from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException
from typing_extensions import override

from lightning_hpu.utilities import defer_sigterm, ends_step, find_whole, is_logging_step, replacing

from .. import migration
from .._internals import is_validation_due


class LastCheckpoint(Checkpoint):
    """Saves every so many optimizer steps, after the last one, and on SIGTERM, which then ends the run.

    Lightning would answer SIGTERM between two micro-batches, whose gradients no checkpoint holds.

    A resumed run skips the validation that was due right after its checkpoint. So where scores decide something,
    `needs_scores` puts such a checkpoint off by one step. That of the last step is saved again, with the verdict of
    early stopping.
    """

    def __init__(self, path: Path, every_n_steps: int, *, needs_scores: bool = False) -> None:
        self.path, self.every_n_steps, self.needs_scores = path, every_n_steps, needs_scores
        self._saved_step = 0
        self._is_put_off = self._awaits_scores = False
        self._position: dict[str, Any] | None = None

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self._has_sigterm = defer_sigterm(trainer)

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._saved_step = trainer.global_step

    @override
    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        self._position = None

    @override
    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if not ends_step(trainer):
            return
        if self.needs_scores:  # checkpoints may then be saved after the validation
            self._position = trainer.fit_loop.state_dict()
        is_due = self._is_put_off or (bool(self.every_n_steps) and trainer.global_step % self.every_n_steps == 0)
        # Asking makes the hosts wait for each other, so it is done when they wait anyway.
        can_ask = trainer.world_size == 1 or is_due or is_logging_step(trainer)
        must_stop = can_ask and self._has_sigterm()
        if not (is_due or must_stop or is_last_step(trainer)):
            return
        may_wait = self.needs_scores and not self._is_put_off and not is_last_step(trainer)
        self._is_put_off = may_wait and is_validation_due(trainer)
        if self._is_put_off:
            return
        self._save(trainer)
        if must_stop:
            raise SIGTERMException
        if trainer.early_stopping_callbacks and is_last_step(trainer):
            self._awaits_scores = is_validation_due(trainer) or not trainer.enable_validation

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.is_last_batch:
            self._save_verdict(trainer)

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_last_batch:  # a training score is judged only now
            self._save_verdict(trainer)

    def _save_verdict(self, trainer: Trainer) -> None:
        if self._awaits_scores:
            self._awaits_scores = False
            self._save(trainer)

    @override
    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._position = checkpoint.get("loops", {}).get("fit_loop")

    @override
    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """Store the position at the step's end. From a later one, Lightning would end the same epoch again."""
        if self._position is not None and "loops" in checkpoint:
            checkpoint["loops"]["fit_loop"] = self._position

    def save_early_stop(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Save a run that was stopped early. Call it as training ends, before averaged weights replace the trained."""
        if trainer.global_step != self._saved_step:
            self._save(trainer)

    def _save(self, trainer: Trainer) -> None:
        save(trainer, self.path)
        self._saved_step = trainer.global_step


def save(trainer: Trainer, path: Path) -> None:
    """Replace the checkpoint at `path`, a file or a folder, atomically. Call it on every rank."""
    with replacing(path, leads=trainer.is_global_zero, barrier=trainer.strategy.barrier) as partial:
        trainer.save_checkpoint(partial, weights_only=False)


def latest(path: Path) -> Path | None:
    """The whole checkpoint that `save` left at `path`, wherever a kill met it."""
    return find_whole(path) or migration.previous_checkpoint(path)


def validates(trainer: Trainer, data: Any) -> bool:
    """Tell whether the run has data to validate on, and is to use it."""
    return bool(trainer.enable_validation and data.val_dataloader())


def is_last_step(trainer: Trainer) -> bool:
    """In `on_train_batch_end`: whether the run ends with this batch."""
    ends_last_epoch = trainer.is_last_batch and trainer.current_epoch + 1 == trainer.max_epochs
    return ends_step(trainer) and (trainer.global_step == trainer.max_steps or ends_last_epoch)
