"""Reads a Trainer's checkpoint in the same way, whether it is a file or a folder of DeepSpeed or FSDP."""

import pickle
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lightning_hpu._core.archives import Archive
from lightning_hpu._core.checkpoints import PathLike
from lightning_hpu._core.parallel.folders import FSDP_REST
from lightning_hpu._core.parallel.fsdp import checkpoint as fsdp
from lightning_hpu._core.parallel.zero import pickles
from lightning_hpu._core.parallel.zero import weights as zero


class StoredCheckpoint:
    """A Trainer's checkpoint on disk: a file, a folder of DeepSpeed, or a sharded folder of FSDP.

    As in `torch.load`, no code in it runs unless `weights_only` is False.
    """

    def __init__(self, path: PathLike, weights_only: bool | None = None) -> None:
        self.path, self._weights_only = Path(path), weights_only
        self._is_folder, self._is_of_deepspeed = self.path.is_dir(), (self.path / zero.TAG).is_dir()

    @property
    def _first_file(self) -> Path:
        if self._is_of_deepspeed:
            return zero.first_file(self.path)
        return self.path / FSDP_REST if self._is_folder else self.path

    def header(self) -> dict[str, Any]:
        """Return the entries beside the weights and the optimizers' states, such as options and progress.

        It needs no other rank, and reads no tensor. It raises `ValueError` if that part is missing or damaged.
        """
        if damage := Archive(self._first_file).find_damage(tensors=False):
            raise ValueError(damage)
        entries = pickles.load(self._first_file, self._weights_only)
        return {name: entries[name] for name in entries if name not in ("state_dict", "module", "optimizer_states")}

    def find_damage(self, rank: int = 0, ranks: int = 1, *, optimizers: bool = True) -> str | None:
        """Check one rank's share of the checksums, and describe the first fault. The shares together cover all.

        On as many ranks as wrote a folder, each checks its own shards. Without `optimizers`, only weights count.
        """
        try:
            archives = [Archive(self._first_file)]
            if self._is_of_deepspeed:
                archives = zero.archives(self.path, self.header(), optimizers=optimizers)
            elif self._is_folder:
                archives += fsdp.archives(self.path, ranks, self._weights_only, optimizers=optimizers)
        except (OSError, ValueError, pickle.UnpicklingError) as error:
            return str(error)
        return next(filter(None, (archive.find_damage(rank, ranks) for archive in archives)), None)

    def read(self) -> dict[str, Any]:
        """Return the checkpoint with whole weights, in this process alone. Of a folder, optimizers are left out."""
        return self._read(None)

    def load_weights(self, module: nn.Module) -> None:
        """Give a module, sharded or not, those of its weights that the checkpoint holds. Call it on every rank."""
        zero.load(module, self._read(module)["state_dict"], strict=False)

    def _read(self, module: nn.Module | None) -> dict[str, Any]:
        """Given a module, leave unread what other ranks hold of it."""
        if self._is_of_deepspeed:
            return zero.read(self.path, lazily=module is not None, weights_only=self._weights_only)
        if self._is_folder:
            return fsdp.load_trainer_folder(self.path, module, [], self._weights_only)
        return dict(torch.serialization.load(self.path, "cpu", weights_only=self._weights_only, mmap=True))
