"""Keeps the checkpoint with the best monitored score, from which a run's model is exported."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_warn
from typing_extensions import override

from .._internals import stop_after_validation
from ..errors import RecipeError
from . import checkpoints, reading

_HIGHER_IS_BETTER = ("val_accuracy", "val_rouge")
_ELSEWHERE = "To go on without it, give last.ckpt as `--ckpt_path`, with another `--output_dir`."


def monitored(callbacks: Sequence[Any]) -> tuple[str, str] | None:
    """Return the score and the mode of the first `ModelCheckpoint` that has one, or else of `EarlyStopping`."""
    kinds = ModelCheckpoint, EarlyStopping
    # A `ModelCheckpoint` that monitors the step or the epoch keeps the latest few.
    watching = [one for kind in kinds for one in callbacks if isinstance(one, kind)]
    scores = [(one.monitor, one.mode) for one in watching if one.monitor not in (None, "step", "epoch")]
    for name, mode in scores:
        if mode == "min" and name.startswith(_HIGHER_IS_BETTER):
            raise RecipeError(f"A higher `{name}` is better. Give its callback `--trainer.callbacks.mode max`.")
    return next(iter(scores), None)


class BestCheckpoint(Callback):
    """Saves a checkpoint whenever the score improves.

    The step and its scores lie in that checkpoint, so no kill can part them from the weights. It is a checkpoint of
    its own, since a user's `ModelCheckpoint` may keep none, keep it elsewhere, or leave out averaged weights.

    Attributes:
        step: The best step so far, or None before the first score.
        scores: All scores of that step.
    """

    def __init__(self, path: Path, monitor: str, mode: str, *, resume: bool) -> None:
        self.path, self.monitor, self.mode, self._resume = path, monitor, mode, resume
        self.step: int | None = None
        self.scores: dict[str, float] = {}
        self._contest: list[Any] = []  # what must be the same for two scores to be compared
        self._judged_step: int | None = None
        self._start: dict[str, Any] | None = None  # the state in the checkpoint that the run goes on from
        self._is_past_fit = self._validates = False

    @override
    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        self._is_past_fit = stage != "fit"
        if self._is_past_fit:
            return
        data = pl_module.datamodule
        self._validates = checkpoints.validates(trainer, data)
        for stopping in trainer.early_stopping_callbacks:
            if self._validates and stopping.monitor.startswith("val"):
                stop_after_validation(stopping)  # so that our checkpoint holds its verdict
        digest, version = getattr(data, "digests", {}).get("validation"), getattr(data, "data_version", None)
        self._contest = [self.monitor, self.mode, digest, version]
        if not (self._resume and (found := checkpoints.latest(self.path))):
            return
        saved = reading.read_header(found).get("callbacks", {}).get(self.state_key, {})
        if (contest := saved.get("contest")) != self._contest:
            if contest and contest[:2] + contest[3:] == [self.monitor, self.mode, version]:
                raise RecipeError(f"{found} was chosen on other validation data. Resume with that. {_ELSEWHERE}")
            rank_zero_warn(f"{found} was chosen by another score or release, so the next score replaces it.")
            return
        reading.require_intact(trainer, found, optimizers=False)
        self.step, self.scores = saved["step"], saved["scores"]

    @override
    def state_dict(self) -> dict[str, Any]:
        return {"contest": self._contest, "step": self.step, "scores": self.scores}

    @override
    def on_load_checkpoint(self, trainer: Any, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._is_past_fit:
            return
        states = checkpoint.get("callbacks", {})
        saved = self._start = states.get(self.state_key, {})
        if self._resume and self.step is None and saved.get("step") is not None and saved["contest"] == self._contest:
            raise RecipeError(f"{self.path} is missing, and the best model would be lost. Put it back. {_ELSEWHERE}")
        for stopping in trainer.early_stopping_callbacks:
            if state := states.get(stopping.state_key):
                state["patience"] = stopping.patience  # a higher one lets a stopped run go on
                trainer.should_stop |= self._resume and state["wait_count"] >= max(stopping.patience, 1)

    @override
    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        """Let the checkpoint that the run goes on from compete, now that the module has restored all of it."""
        start, self._start = self._start, None
        if start is None:
            return
        if start.get("step") == trainer.global_step and start["contest"] == self._contest:
            self._compete(trainer, start["scores"])
        if self.step is None:
            rank_zero_warn(
                f"The best model will be chosen among the steps after {trainer.global_step:,}, since this run's folder"
                f" has no earlier one with a score for `{self.monitor}`."
            )

    @override
    def on_sanity_check_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.monitor.startswith("val") and self.monitor not in (names := sorted(trainer.callback_metrics)):
            rank_zero_warn(f"`{self.monitor}` is monitored, but the first validation gave only {names}.")

    def is_better(self, score: float, other: float) -> bool:
        return score < other if self.mode == "min" else score > other

    def awaits_validation(self, trainer: Trainer) -> bool:
        """Tell whether the last step has no score yet, which the validation that follows `fit` will give it."""
        return self._validates and not self._is_past_fit and self._judged_step != trainer.global_step

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._judge(trainer)

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._validates:
            self._judge(trainer)

    def _judge(self, trainer: Trainer) -> None:
        logged, kinds = trainer.callback_metrics, ("val_", "train_", self.monitor)
        self._compete(trainer, {name: float(logged[name]) for name in logged if name.startswith(kinds)})

    def _compete(self, trainer: Trainer, scores: dict[str, float]) -> None:
        self._judged_step = trainer.global_step
        score = scores.get(self.monitor, math.nan)
        wins = math.isfinite(score) and (self.step is None or self.is_better(score, self.scores[self.monitor]))
        if trainer.strategy.broadcast(wins):  # a score that a subclass logs may differ between the ranks
            self.step, self.scores = trainer.global_step, trainer.strategy.broadcast(scores)
            checkpoints.save(trainer, self.path)
