"""Reads and checks the checkpoint that a command starts from, be it a file or a folder."""

import pickle
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from typing_extensions import override

from lightning_hpu import HPUCheckpointIO
from lightning_hpu.utilities import StoredCheckpoint

from ..errors import RecipeError
from ..ranks import gather

_REMEDY = "Put a good copy back, or start again with `--overwrite`."


def local_path(ckpt_path: str | None) -> Path | None:
    """Return the path that `--ckpt_path` names, unless it is an address or a word that Lightning resolves."""
    return (
        Path(ckpt_path) if ckpt_path and ckpt_path not in ("best", "last", "hpc") and "://" not in ckpt_path else None
    )


def read_header(path: Path | None) -> dict[str, Any]:
    """Return a checkpoint's options, position and digests, and nothing if there is no path."""
    if path is None:
        return {}
    if not path.exists():
        raise RecipeError(f"{path}: there is no such checkpoint. A run keeps its own in checkpoints/last.ckpt.")
    try:
        return StoredCheckpoint(path, weights_only=True).header()
    except ValueError as damage:
        if ".ckpt" in path.suffixes:
            raise RecipeError(f"The checkpoint {damage}. {_REMEDY}") from None
    except (RuntimeError, OSError, pickle.UnpicklingError):
        pass
    raise RecipeError(
        f"{path} is not a recipe's checkpoint, or is damaged. A run keeps its own in checkpoints/last.ckpt. Give a"
        " Hugging Face model as `--model.model_name_or_path`."
    )


def require_intact(trainer: Trainer, path: Path, *, optimizers: bool) -> None:
    """Refuse a damaged checkpoint on all ranks, which share the reading. Call it on every rank."""
    share = trainer.global_rank, trainer.world_size
    if path.is_file() and not getattr(trainer.strategy, "shards_weights", False):
        share = trainer.local_rank, trainer.num_devices  # each host reads all of it, and may have a copy of its own
    faults = gather(StoredCheckpoint(path, weights_only=True).find_damage(*share, optimizers=optimizers))
    if damage := next(filter(None, faults), None):
        raise RecipeError(f"The checkpoint {damage}. {_REMEDY}")


class CheckpointCheck(Callback):
    """Checks a command's checkpoint as soon as the ranks have met, before the model is built or a file is written."""

    def __init__(self, path: Path, command: str) -> None:
        self.path, self.command = path, command

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == self.command:
            optimizers = stage == "fit" and not getattr(trainer.strategy, "load_full_weights", False)
            require_intact(trainer, self.path, optimizers=optimizers)


class WholeWeightsIO(HPUCheckpointIO):
    """Lets a strategy that shards nothing evaluate or predict from a folder."""

    @override
    def load_checkpoint(self, path: Any, map_location: Any = "cpu", weights_only: bool | None = None) -> dict[str, Any]:
        return StoredCheckpoint(path, weights_only).read()
