"""Checkpoints that several ranks write or read."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch.distributed as dist
from lightning.fabric.utilities.exceptions import MisconfigurationException

from lightning_hpu._core import atomic
from lightning_hpu._core.checkpoints import PathLike
from lightning_hpu._core.distributed.collectives import barrier
from lightning_hpu._core.parallel import shards

FSDP_REST = "meta.pt"  # the file of a sharded folder that holds all but the models and optimizers


def save_whole(io: Any, checkpoint: dict[str, Any], path: PathLike, storage_options: Any) -> None:
    """Gather a checkpoint on rank 0 and save it as an ordinary file, which opens anywhere."""
    checkpoint = shards.gather_on_rank_zero(checkpoint)
    if dist.get_rank() == 0:
        io.save_checkpoint(checkpoint, path, storage_options=storage_options)


@contextmanager
def new_folder(path: PathLike, storage_options: Any, *, marker: str) -> Iterator[Path]:
    """Yield a folder for all ranks to write in. Once complete it replaces `path`, a file or a folder with `marker`."""
    if storage_options is not None or "://" in str(path):
        raise MisconfigurationException(
            f"Every rank writes its own part of a sharded checkpoint, so {path} must be a plain path, without"
            " `storage_options`, on a file system that all ranks share."
        )
    paths = [os.path.abspath(path)]
    dist.broadcast_object_list(paths, 0)
    target = Path(paths[0])
    if target.is_dir() and any(target.iterdir()) and not (target / marker).exists():
        raise IsADirectoryError(f"{target} holds something other than such a checkpoint. Choose another path.")
    with atomic.replacing(target, leads=dist.get_rank() == 0, barrier=barrier) as partial:
        partial.mkdir(exist_ok=True)
        yield partial
