"""What a run measured, as the entries of `metrics.json` and as a table."""

import math
import resource
from importlib.metadata import version
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from typing_extensions import override

from lightning_hpu import HPUAccelerator, __version__, emulator
from lightning_hpu.callbacks import ThroughputMeter

from .best import BestCheckpoint
from .checkpoints import is_last_step
from .presets import Preset

_EMULATED = "Emulated: these times say nothing about a Gaudi card."
_PUBLISHED = "`published` figures are other people's, measured with the preset's own settings."


class Report(ThroughputMeter):
    """Adds to the throughput the scores before and after training, and the fullest device's memory."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.scores: dict[str, float] = {}
        self.validated_step: int | None = None
        self._memory: dict[str, float] = {}

    @override
    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in self.scores.items() if name.endswith("_before")}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.scores.update(state_dict)

    @override
    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        super().on_train_batch_end(trainer, *args, **kwargs)
        if is_last_step(trainer):
            trainer.should_stop = True  # makes Lightning log and validate, which `max_steps` alone does not

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_validation_end(trainer, pl_module)
        if trainer.sanity_checking:
            earlier = self.state_dict()  # a resumed run keeps those of its start
            self._note(trainer, "val_", suffix="_before")
            self.scores |= earlier
        else:
            self._note(trainer, "val_")
            self.validated_step = trainer.global_step

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_end(trainer, pl_module)
        self._note(trainer, "train_")

    @override
    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._note(trainer, "test_")

    @override
    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_predict_end(trainer, pl_module)
        self._note(trainer, "predict_")

    def _note(self, trainer: Trainer, prefix: str, suffix: str = "") -> None:
        logged = trainer.callback_metrics
        self.scores |= {name + suffix: value.item() for name, value in logged.items() if name.startswith(prefix)}
        device = trainer.strategy.root_device
        peak = torch.tensor(_peak_bytes(device) / 2**30, device=device)
        self._memory["peak_memory_gb"] = trainer.strategy.reduce(peak, reduce_op="max").item()

    def describe_best(self, trainer: Trainer, best: BestCheckpoint) -> None:
        """Give the plain names to the scores of the exported step, and `_last` to those of the last one."""
        if best.step is None:
            rank_zero_warn(f"`{best.monitor}` never had a finite value, so the model is that of the last step.")
            return
        kept = {name if name.endswith("_before") else f"{name}_last": value for name, value in self.scores.items()}
        self.scores = kept | best.scores | {"best_step": best.step}
        before, score = kept.get(f"{best.monitor}_before"), best.scores[best.monitor]
        if before is not None and trainer.num_sanity_val_steps == math.inf and best.is_better(before, score):
            rank_zero_warn(
                f"No step was as good as the model that the run began with: `{best.monitor}` was {before:.5g} then."
                f" The exported model is the best trained one, of step {best.step:,}, with {score:.5g}."
            )

    def metrics(self, trainer: Trainer, preset: Preset | None) -> dict[str, Any]:
        kind = trainer.strategy.root_device.type
        is_emulated = kind == "hpu" and emulator.is_active()
        metrics: dict[str, Any] = dict(sorted(self.scores.items(), key=lambda item: _before_first(item[0])))
        if trainer.state.fn == "fit" or trainer.global_step:
            metrics["steps"] = trainer.global_step
        metrics |= self.summary | getattr(trainer.lightning_module, "summary", {}) | self._memory
        if preset and preset.published and kind in ("hpu", "cuda") and not is_emulated:
            for name, figures in preset.published.items():
                metrics |= {f"published_{name}_{device}": figure for device, figure in figures.items()}
            metrics["published_source"] = preset.source
        metrics |= {
            "device": kind,
            "device_name": _device_name(kind),
            "devices": trainer.world_size,
            "emulated": is_emulated,
            "mode": "lazy" if kind == "hpu" and HPUAccelerator.is_lazy() else "eager",
            "precision": trainer.precision,
            "strategy": type(trainer.strategy).__name__,
            "lightning_hpu_version": __version__,
            **{f"{name}_version": version(name) for name in ("torch", "lightning", "transformers")},
        }
        # JSON has no NaN.
        return {name: None if isinstance(v, float) and not math.isfinite(v) else v for name, v in metrics.items()}


def table(metrics: dict[str, Any]) -> str:
    device = f"{metrics['devices']} x {metrics['device_name']}{' (emulated)' if metrics['emulated'] else ''}"
    rows = {"device": f"{device}, {metrics['mode']}, {metrics['precision']}"}
    told = ("command", "device", "device_name", "devices", "emulated", "mode", "precision")
    for name, value in metrics.items():
        if name not in told and not name.endswith("_version"):
            rows[name] = f"{value:.5g}" if isinstance(value, float) else "not finite" if value is None else str(value)
    width = max(map(len, rows))
    notes = [_EMULATED] * metrics["emulated"] + [_PUBLISHED] * ("published_source" in metrics)
    if "best_step" in metrics:
        notes.append(f"The model and its scores are of step {metrics['best_step']:,}; `_last` marks the last step's.")
    return "\n".join([*(f"{name:<{width}}  {value}" for name, value in rows.items()), *notes])


def _before_first(name: str) -> tuple[str, bool]:
    return name.removesuffix("_before"), not name.endswith("_before")


def _peak_bytes(device: torch.device) -> int:
    if device.type in ("hpu", "cuda"):
        return int(torch.get_device_module(device).max_memory_allocated())
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def _device_name(kind: str) -> str:
    return str(torch.get_device_module(kind).get_device_name() if kind in ("hpu", "cuda") else kind)
