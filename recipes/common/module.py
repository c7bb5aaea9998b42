"""The LightningModule of the recipes: optimizer, exact averages, resuming and export."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.plugins import MixedPrecision
from torch import Tensor, nn
from transformers import get_scheduler
from typing_extensions import override

from lightning_hpu.data import StaticBatch
from lightning_hpu.utilities import gather_state_dict, is_logging_step

from . import arguments, migration, models, random_state
from ._internals import forget_train_loader, keep_unsaved_buffers_local, local_shard, whole_shape
from .errors import RecipeError
from .ranks import gather

_SCHEDULES = {"constant": "constant_with_warmup", "linear": "linear", "cosine": "cosine"}


class RecipeModule(LightningModule):
    """A recipe supplies `build_model` and `losses`. Its batches are `StaticBatch`es.

    Args:
        model_name_or_path: A hub name or a folder.
        learning_rate: The peak rate of AdamW.
        weight_decay: For matrices; biases and norms get none.
        warmup_steps: Optimizer steps over which the rate rises from zero.
        lr_schedule: What follows the warm-up. The last two fall to zero at the end of the run.
        gradient_checkpointing: Recompute activations in the backward pass, to save memory.
        trust_remote_code: Run Python code that comes with the model.

    Attributes:
        model: The Hugging Face model, once `configure_model` has run. The Trainer calls that.
        summary: A recipe's own entries for `metrics.json`.
    """

    model: Any

    def __init__(
        self,
        model_name_or_path: str | None = None,
        learning_rate: float = 5e-5,
        weight_decay: float = 0.0,
        warmup_steps: int = 0,
        lr_schedule: Literal["constant", "linear", "cosine"] = "constant",
        gradient_checkpointing: bool = False,
        trust_remote_code: bool = False,
    ) -> None:
        super().__init__()
        self.save_hyperparameters(logger=False)
        arguments.keep_plain(self, "model.")
        if min(learning_rate, weight_decay, warmup_steps) < 0:
            raise RecipeError("`--model.learning_rate`, `weight_decay` and `warmup_steps` cannot be negative.")
        self.model_name_or_path = models.locate(arguments.plain(model_name_or_path))
        self.trust_remote_code = trust_remote_code
        self.gradient_checkpointing = gradient_checkpointing
        self.learning_rate, self.weight_decay = learning_rate, weight_decay
        self.warmup_steps, self.lr_schedule = warmup_steps, lr_schedule
        self.model = None
        self.summary: dict[str, Any] = {}
        self._tallies: dict[str, Tensor] = {}
        self._loss_sum, self._loss_count = torch.zeros(()), 0
        self._random_states: list[dict[str, Any]] | None = None
        self._rate_factor = 1.0  # from a resumed checkpoint's learning rate to this run's

    def build_model(self) -> nn.Module:
        raise NotImplementedError

    def losses(self, batch: StaticBatch) -> tuple[Tensor, Tensor]:
        """The loss of each unit, such as a token, with 0 for padding; and 1 for each real unit. Both `[batch, ...]`."""
        raise NotImplementedError

    @override
    def configure_model(self) -> None:
        if self.model is None:
            # Lightning would build on the card, where each initialiser compiles and the seed gives other weights.
            with nullcontext() if self.shards_weights else torch.device("cpu"):
                self.model = self.build_model().train()
            keep_unsaved_buffers_local(self)

    @property
    def loading(self) -> dict[str, Any]:
        """The options for `from_pretrained`. On CUDA, Transformers would download hub kernels, which are code."""
        return {"dtype": torch.float32, "trust_remote_code": self.trust_remote_code, "use_kernels": False}

    @override
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    def export(self, folder: str | Path) -> None:
        """Write the model in Hugging Face's format. Call it on every rank."""
        state = gather_state_dict(self.model)
        if self.trainer.is_global_zero:
            self.model.save_pretrained(folder, state_dict=state)
            if tokenizer := getattr(self.datamodule, "tokenizer", None):
                tokenizer.save_pretrained(folder)

    @property
    def datamodule(self) -> Any:
        return getattr(self._trainer, "datamodule", None)

    @property
    def speed_up(self) -> Callable[[nn.Module], None] | None:
        """An HPU strategy's way to graph or compile a decoding step."""
        return getattr(self._trainer and self._trainer.strategy, "speed_up", None)

    @property
    def shards_weights(self) -> bool:
        """Whether each call of the model is a collective, which every rank must join."""
        return getattr(self._trainer and self._trainer.strategy, "shards_weights", False)

    # Training

    @override
    def configure_optimizers(self) -> Any:
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        groups = [
            {"params": parameters, "weight_decay": self.weight_decay if is_matrix else 0.0}
            for is_matrix in (True, False)
            if (parameters := [p for p in trained if (len(whole_shape(p)) > 1) == is_matrix])
        ]
        optimizer = torch.optim.AdamW(groups, self.learning_rate, fused=self._fuses_in_torch())
        steps = None if self.lr_schedule == "constant" else self._total_steps()
        scheduler = get_scheduler(_SCHEDULES[self.lr_schedule], optimizer, self.warmup_steps, steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def _fuses_in_torch(self) -> bool | None:
        """The card has `use_fused_adam` instead, and Lightning will not clip for a fused optimizer under autocast."""
        has_kernel = self.trainer.strategy.root_device.type in ("cpu", "cuda")
        return (has_kernel and not isinstance(self.trainer.precision_plugin, MixedPrecision)) or None

    def _total_steps(self) -> int:
        steps = self.trainer.estimated_stepping_batches
        # The estimate has built the loader, and Lightning restores the position only of one that it builds later.
        forget_train_loader(self.trainer)
        if not 0 <= steps < float("inf"):
            raise RecipeError(f"A {self.lr_schedule} schedule needs to know its end. Give `--trainer.max_steps`.")
        return int(steps)

    @override
    def on_train_start(self) -> None:
        self._loss_sum, self._loss_count = torch.zeros((), device=self.device), 0
        if self._random_states is not None:
            random_state.restore(self.trainer, self._random_states)
            self._random_states = None
        self._scale_learning_rate()
        # After an epoch's last batch Lightning resumes the next one as if within it, and never counts it as begun.
        # A checkpoint of that epoch would then start it again.
        loop: Any = self.trainer.fit_loop
        if loop.restarted_mid_epoch and loop.epoch_progress.total.ready == loop.epoch_progress.total.processed:
            loop.reset_restart_stage()

    @override
    def training_step(self, batch: StaticBatch, batch_idx: int) -> Tensor:
        loss = batch.loss(self.losses(batch)[0])
        with torch.autocast(self.device.type, enabled=False):
            self._loss_sum.add_(loss.detach())
        self._loss_count += 1
        return loss

    @override
    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        # Logged in every step, the progress bar would make the host wait in every step.
        if is_logging_step(self.trainer) and self._loss_count:
            mean = self.trainer.strategy.reduce(self._loss_sum.clone(), reduce_op="mean").item() / self._loss_count
            self._require_finite(math.isfinite(mean), "The loss is")
            self._loss_sum.zero_()
            self._loss_count = 0
            rate = self.trainer.optimizers[0].param_groups[0]["lr"]
            self.log("train_loss", torch.tensor(mean), prog_bar=True)
            self.log("learning_rate", torch.tensor(float(rate)))

    @torch.no_grad()
    def check_weights(self) -> None:
        """Call it on every rank, before the weights are written anywhere. It makes the host wait."""
        shards = [local_shard(parameter) for parameter in self.parameters() if parameter.requires_grad]
        sums = [shard.sum(dtype=torch.float32).to(self._loss_sum.device) for shard in shards]
        is_finite = bool(torch.stack([self._loss_sum, *sums]).isfinite().all())
        self._require_finite(all(gather(is_finite)), "The loss or a weight is")

    def _require_finite(self, is_finite: bool, subject: str) -> None:
        if not is_finite:
            raise RecipeError(
                f"{subject} not finite after {self.global_step:,} steps, so nothing more is saved or exported. Lower"
                " `--model.learning_rate`, or use bfloat16 in place of float16. An earlier checkpoint stays as it is,"
                " and `--ckpt_path` starts another run from it."
            )

    @override
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.check_weights()
        checkpoint["random_states"] = random_state.collect(self.trainer)
        checkpoint["data_version"] = migration.FORMAT
        checkpoint["data_digest"] = getattr(self.datamodule, "digests", {}).get("train")

    @override
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._trainer is not None and self.trainer.state.fn == "fit":
            self._random_states = checkpoint.get("random_states")
            migration.upgrade_checkpoint(checkpoint, self.datamodule)
            for group in (group for state in checkpoint.get("optimizer_states", ()) for group in state["param_groups"]):
                group["fused"] = self._fuses_in_torch()
            self._note_learning_rate(checkpoint)

    def _note_learning_rate(self, checkpoint: dict[str, Any]) -> None:
        saved = checkpoint.get("hyper_parameters", {}).get("learning_rate", self.learning_rate)
        if saved == self.learning_rate:
            return
        if not saved:
            raise RecipeError(f"This checkpoint resumes only at its own `--model.learning_rate`, {saved}.")
        self._rate_factor = self.learning_rate / saved

    def _scale_learning_rate(self) -> None:
        """Apply a rate that differs from the checkpoint's, which the restored optimizer and schedule have overruled."""
        factor, self._rate_factor = self._rate_factor, 1.0
        if factor == 1:
            return
        schedules: list[Any] = [config.scheduler for config in self.trainer.lr_scheduler_configs]
        for schedule in schedules:
            schedule.base_lrs = [rate * factor for rate in schedule.base_lrs]
        if not getattr(self.trainer.strategy, "load_full_weights", False):  # DeepSpeed's optimizer is then a new one
            for group in (group for optimizer in self.trainer.optimizers for group in optimizer.param_groups):
                group.update({name: group[name] * factor for name in ("lr", "initial_lr") if name in group})

    # Evaluation

    def evaluate(self, batch: StaticBatch) -> None:
        """A validation or test step: `tally` what it measures."""
        self.tally("loss", batch, *self.losses(batch))

    def tally(self, name: str, batch: StaticBatch, values: Tensor, counts: Tensor) -> None:
        """The score `name` will be all real rows' values over their counts, whatever the batches and ranks."""
        with torch.autocast(self.device.type, enabled=False):
            pair = torch.stack([batch.sum(values), batch.sum(counts)])
            self._tallies[name] = self._tallies.get(name, torch.zeros_like(pair)) + pair

    def scores(self, averages: dict[str, float]) -> dict[str, float]:
        """What is logged at the end of an evaluation, given the tallies' averages."""
        return averages

    def _log_scores(self, prefix: str) -> None:
        everyone = gather({name: pair.cpu().double() for name, pair in self._tallies.items()})
        totals = {name: torch.stack([tallies[name] for tallies in everyone]).sum(0) for name in self._tallies}
        self._tallies = {}
        if totals:
            scores = self.scores({name: float(total / count) for name, (total, count) in totals.items()})
            self._require_finite(math.isfinite(scores.get("loss", 0)), "The held-out loss is")
            for name, value in scores.items():
                self.log(f"{prefix}_{name}", value, prog_bar=name == "loss", sync_dist=True)

    @override
    def validation_step(self, batch: StaticBatch, batch_idx: int) -> None:
        self.evaluate(batch)

    @override
    def test_step(self, batch: StaticBatch, batch_idx: int) -> None:
        self.evaluate(batch)

    @override
    def on_validation_epoch_end(self) -> None:
        self._log_scores("val")

    @override
    def on_test_epoch_end(self) -> None:
        self._log_scores("test")
