"""The folder of a run. It overwrites no earlier result unasked."""

import itertools
import json
import os
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from typing_extensions import override

from ..errors import RecipeError
from . import checkpoints

_PRODUCTS = {"fit": ("model", "checkpoints"), "predict": ("predictions.jsonl", "predictions.partial", "images")}


def new_run_folder(recipe: str) -> Path:
    """Every rank finds the same one, because none is made before all ranks have started."""
    root = Path(os.environ.get("LIGHTNING_HPU_RUNS", "runs"))
    return next(path for number in itertools.count(1) if not (path := root / f"{recipe}-{number}").exists())


def config_path(folder: Path, command: str) -> Path:
    return folder / ("config.yaml" if command == "fit" else f"{command}_config.yaml")


def checkpoint_path(folder: Path) -> Path:
    return folder / "checkpoints" / "last.ckpt"


class RunFolder(Callback):
    """Holds the run's settings, `metrics.json`, and after `fit` the model."""

    def __init__(self, path: Path, command: str, config: str, *, resume: bool, overwrite: bool) -> None:
        self.path, self.command, self.resume = path, command, resume
        self._config, self._is_exported = config, False
        if path.exists() and not path.is_dir():
            raise RecipeError(f"{path} is a file. Give `--output_dir` a folder.")
        earlier = [name for name in _PRODUCTS.get(command, ()) if _has_content(path / name)]
        if (metrics := self._earlier_metrics()) and self._prefix(metrics) + "command" in metrics:
            earlier.append("metrics.json")
        if earlier and not (resume or overwrite):
            remedy = "`--resume` to go on from there, " * (command in _PRODUCTS)
            raise RecipeError(
                f"{path} already holds the {' and '.join(earlier)} of an earlier run. Pass another `--output_dir`,"
                f" {remedy}or `--overwrite`."
            )

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if trainer.is_global_zero:
            self.path.mkdir(parents=True, exist_ok=True)
            config_path(self.path, self.command).write_text(self._config, encoding="utf-8")

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero and trainer.ckpt_path is None:
            checkpoints.remove(checkpoint_path(self.path))  # `--resume` must not find the overwritten run's

    @override
    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        partial = self.path / "model.partial"
        if trainer.is_global_zero:
            checkpoints.remove(partial)
        pl_module.export(partial)
        if trainer.is_global_zero:
            checkpoints.remove(self.path / "model")
            partial.rename(self.path / "model")
        self._is_exported = True

    @override
    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._is_exported:  # resumed after the last step
            self.on_train_end(trainer, pl_module)

    def write_metrics(self, metrics: dict[str, Any]) -> None:
        """Another command's entries stay, and this one's then carry its name as a prefix."""
        earlier = self._earlier_metrics()
        prefix = self._prefix(earlier)
        others = tuple(f"{name}_" for name in ("fit", "validate", "test", "predict") if f"{name}_command" in earlier)
        is_kept = (lambda name: not name.startswith(prefix)) if prefix else (lambda name: name.startswith(others))
        merged = {name: value for name, value in earlier.items() if is_kept(name)}
        for name, value in {"command": self.command, **metrics}.items():
            merged[prefix + name.removeprefix(prefix)] = value
        partial = self.path / "metrics.partial"
        partial.write_text(json.dumps(merged, indent=2) + "\n")
        partial.replace(self.path / "metrics.json")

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
