"""The folder of a run. It overwrites no earlier result unasked."""

import json
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from safetensors import SafetensorError
from typing_extensions import override

from lightning_hpu.utilities import StoredCheckpoint, replacing

from .. import migration
from ..errors import RecipeError
from . import checkpoints, claims, files, reading
from .best import BestCheckpoint

_PRODUCTS = {"fit": ("model", "checkpoints"), "predict": ("predictions.jsonl", "predictions.partial", "images")}


def config_path(folder: Path, command: str) -> Path:
    return folder / ("config.yaml" if command == "fit" else f"{command}_config.yaml")


def checkpoint_path(folder: Path) -> Path:
    return folder / "checkpoints" / "last.ckpt"


def best_path(folder: Path) -> Path:
    return folder / "checkpoints" / "best.ckpt"


def place_snapshots(callback: ModelCheckpoint, folder: Path) -> None:
    """Keep a user's checkpoints in the run's folder, whatever the logger, and apart from the run's own."""
    own = checkpoint_path(folder).parent
    if callback.dirpath is None:
        callback.dirpath = str((folder / "snapshots").resolve())
    elif Path(callback.dirpath) == own.resolve() and (callback.save_last or callback.filename in ("last", "best")):
        raise RecipeError(
            f"A `ModelCheckpoint` would replace the run's own last.ckpt or best.ckpt in {own}. Give it another"
            " `dirpath`, or none."
        )


class RunFolder(Callback):
    """Holds the run's settings, `metrics.json`, and after `fit` the model.

    What an earlier run has left is touched only once this one is past all that could refuse it.
    With `best`, the model is that of the best step, and else that of the last.
    """

    best: BestCheckpoint | None = None

    def __init__(self, path: Path, command: str, config: str, *, resume: bool, overwrite: bool) -> None:
        self.path, self.command, self.resume = path, command, resume
        self._config, self._overwrite = config, overwrite
        self._is_accepted = self._is_exported = False
        self._lock: ExitStack | None = None
        self._refuse_earlier_results()

    def _refuse_earlier_results(self) -> None:
        path = self.path
        if path.exists() and not path.is_dir():
            raise RecipeError(f"{path} is a file. Give `--output_dir` a folder.")
        earlier = [name for name in _PRODUCTS.get(self.command, ()) if _has_content(path / name)]
        if (metrics := self._earlier_metrics()) and self._prefix(metrics) + "command" in metrics:
            earlier.append("metrics.json")
        if earlier and not (self.resume or self._overwrite):
            can_go_on = self.command == "predict" or (
                self.command == "fit" and checkpoints.latest(checkpoint_path(path))
            )
            remedy = "`--resume` to go on from there, " * bool(can_go_on)
            raise RecipeError(
                f"{path} already holds the {' and '.join(earlier)} of an earlier run. Pass another `--output_dir`,"
                f" {remedy}or `--overwrite`."
            )

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if trainer.is_global_zero and self._lock is None:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = ExitStack()
            self._lock.enter_context(claims.locked(self.path))
            self._refuse_earlier_results()  # again: another job may have ended meanwhile
            if not (config := config_path(self.path, self.command)).exists():
                files.write_text(config, self._config)
            if self.command == "predict" and self.resume:
                migration.set_predictions_aside(self.path, trainer.lightning_module.datamodule)

    def release(self) -> None:
        if self._lock is not None:
            self._lock.close()
            self._lock = None

    def _accept(self, trainer: Trainer, *_: Any) -> None:
        if trainer.is_global_zero and not self._is_accepted:
            with files.replacing(config_path(self.path, self.command)) as partial:
                partial.write_text(self._config, encoding="utf-8")
                if trainer.state.fn == "fit" and not self.resume:  # `--resume` must not find the overwritten run's
                    for path in (best_path(self.path), checkpoint_path(self.path)):
                        while found := checkpoints.latest(path):
                            files.remove(found)
        self._is_accepted = True

    on_sanity_check_start = on_train_start = on_predict_epoch_start = _accept  # type: ignore[assignment]
    on_validation_end = on_test_end = _accept  # type: ignore[assignment]

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.best is None:  # or the checkpoints that are still to be written would get the best weights
            self._export(trainer, pl_module)

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Export the best model once the last step has its score, or the last one if no step was left to run."""
        if self.command != "fit" or self._is_exported or (self.best and self.best.awaits_validation(trainer)):
            return
        self._accept(trainer)
        if source := self._source_of_weights(trainer):
            reading.require_intact(trainer, source, optimizers=False)
            StoredCheckpoint(source, weights_only=True).load_weights(pl_module)
        self._export(trainer, pl_module)

    def _source_of_weights(self, trainer: Any) -> Path | None:
        """Name the checkpoint to export, unless the module has its weights. Averaged ones it has only by training."""
        has_best = self.best is not None and self.best.step is not None
        found = checkpoints.latest(best_path(self.path) if has_best else checkpoint_path(self.path))
        header = reading.read_header(found)
        if header.get("global_step") != trainer.global_step:
            return found if has_best else None
        return found if "averaging_state" in header else None

    def _export(self, trainer: Trainer, pl_module: Any) -> None:
        if hasattr(pl_module, "check_weights"):
            pl_module.check_weights()
        try:
            with replacing(self.path / "model", leads=trainer.is_global_zero) as partial:
                pl_module.export(partial)
                if trainer.is_global_zero:
                    files.set_aside_unless_covered(self.path / "model", partial)
        except (OSError, SafetensorError) as error:
            raise RecipeError(f"The model cannot be written to {self.path}: {error}. `--resume` tries again.") from None
        self._is_exported = True

    def write_metrics(self, metrics: dict[str, Any]) -> None:
        """Another command's entries stay, and this one's then carry its name as a prefix."""
        earlier = self._earlier_metrics()
        prefix = self._prefix(earlier)
        others = tuple(f"{name}_" for name in ("fit", "validate", "test", "predict") if f"{name}_command" in earlier)
        is_kept = (lambda name: not name.startswith(prefix)) if prefix else (lambda name: name.startswith(others))
        merged = {name: value for name, value in earlier.items() if is_kept(name)}
        for name, value in {"command": self.command, **metrics}.items():
            merged[prefix + name.removeprefix(prefix)] = value
        files.write_text(self.path / "metrics.json", json.dumps(merged, indent=2) + "\n")

    def _earlier_metrics(self) -> dict[str, Any]:
        path = self.path / "metrics.json"
        try:
            return dict(json.loads(path.read_bytes())) if path.exists() else {}
        except (TypeError, ValueError):
            raise RecipeError(f"{path} is not a recipe's. Move it, or pass another `--output_dir`.") from None

    def _prefix(self, earlier: dict[str, Any]) -> str:
        return f"{self.command}_" if earlier and earlier.get("command") != self.command else ""


def _has_content(path: Path) -> bool:
    """A killed run's half-written checkpoint is no result."""
    return any(part.suffix != ".partial" for part in path.iterdir()) if path.is_dir() else path.exists()
