"""Checkpoint files, for the Trainer and for Fabric."""

import os
from typing import Any

import torch
from typing_extensions import override

from lightning_hpu._core import checkpoints
from lightning_hpu._core.checkpoints import PathLike

from .._lightning import CheckpointIO, TorchCheckpointIO

__all__ = ["HPUCheckpointIO"]


class HPUCheckpointIO(TorchCheckpointIO):
    """Saves CPU tensors in stock PyTorch's format, with their ties. A kill cannot leave a file half written."""

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], path: PathLike, storage_options: Any = None) -> None:
        if storage_options is not None:
            raise TypeError("HPUCheckpointIO takes no `storage_options`. Subclass it to use them.")
        checkpoints.save(checkpoint, path)

    @override
    def load_checkpoint(
        self, path: PathLike, map_location: Any = "cpu", weights_only: bool | None = None
    ) -> dict[str, Any]:
        return checkpoints.load(path, map_location, weights_only)


def load_mapped(io: CheckpointIO, path: PathLike, weights_only: bool | None) -> dict[str, Any]:
    """Map a local file into memory, so that the ranks of a host share one copy, unless `io` is the user's own."""
    if type(io) is not HPUCheckpointIO or not os.path.isfile(path):
        return io.load_checkpoint(path, weights_only=weights_only)
    checkpoint: dict[str, Any] = torch.serialization.load(path, "cpu", weights_only=weights_only, mmap=True)
    return checkpoint
