"""What the DeepSpeed and FSDP strategies share."""

import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.fabric.utilities.types import _PATH
from typing_extensions import override

from lightning_hpu.checkpoint import HPUCheckpointIO
from lightning_hpu.strategies import loops, shards
from lightning_hpu.strategies.parallel import HPUParallelBase


class ShardedStrategy(HPUParallelBase):
    """Each card holds a part of the optimizer's state, and perhaps of the gradients and the weights."""

    @property
    def shards_weights(self) -> bool:
        """Whether calling a module gathers its weights, so that all ranks must make the same calls."""
        return True

    def _refused_switches(self) -> Mapping[str, str]:
        """The reason for each switch that does not combine with this strategy."""
        raise NotImplementedError

    @override
    def _check_switches(self) -> None:
        refused = {name: why for name, why in self._refused_switches().items() if getattr(self.gaudi_config, name)}
        if refused:
            reasons = " ".join(f"`{name}`: {why}." for name, why in refused.items())
            raise MisconfigurationException(
                f"{type(self).__name__} cannot apply all of the Gaudi config. {reasons}"
                f" Turn {' and '.join(f'`{name}`' for name in refused)} off."
            )
        super()._check_switches()

    @override
    def setup_environment(self) -> None:
        self._check_switches()  # again: they may have changed since the Trainer was built
        super().setup_environment()

    @override
    def setup(self, trainer: pl.Trainer) -> None:
        super().setup(trainer)
        # Buffers that the engines allocate in inference mode could never be trained with.
        loops.evaluate_without_inference_mode(trainer)

    @override
    def teardown(self) -> None:
        if not self.shards_weights:
            return super().teardown()
        # The shards stay where they are: they can be gathered only from there.
        self._undo_switches()
        parts: Any = (self.cluster_environment, self.precision_plugin, self.accelerator, self.checkpoint_io)
        for part in parts:
            part.teardown()

    @override
    def on_validation_start(self) -> None:
        self._require_equal_batches()

    on_test_start = on_predict_start = on_validation_start

    def _require_equal_batches(self) -> None:
        if not self.shards_weights:
            return
        assert self.lightning_module is not None
        loop: Any = self.lightning_module.trainer._active_loop
        counts: list[Any] = [None] * self.world_size
        dist.all_gather_object(counts, loop.max_batches)
        if any(count != counts[0] for count in counts):
            raise MisconfigurationException(
                f"The ranks have {counts} batches, but with sharded weights each step needs all of them, and one would"
                " wait forever. Give the loader a `DistributedSampler`, which pads, or pad the data."
            )

    # Checkpoints

    def _save_file(self, checkpoint: dict[str, Any], path: _PATH, storage_options: Any) -> None:
        """An ordinary checkpoint, which opens anywhere."""
        checkpoint = shards.gather_on_rank_zero(checkpoint)
        if self.is_global_zero:
            self.checkpoint_io.save_checkpoint(checkpoint, path, storage_options=storage_options)

    def _load_file(self, path: _PATH, weights_only: bool | None) -> dict[str, Any]:
        if type(self.checkpoint_io) is not HPUCheckpointIO or not os.path.isfile(path):
            return self.checkpoint_io.load_checkpoint(path, weights_only=weights_only)
        # Mapped, so that the ranks of a host share one copy.
        checkpoint: dict[str, Any] = torch.serialization.load(path, "cpu", weights_only=weights_only, mmap=True)
        return checkpoint

    @contextmanager
    def _checkpoint_folder(self, path: _PATH, storage_options: Any, *, marker: str) -> Iterator[Path]:
        """A folder for all ranks to write in. It replaces `path`, a file or a folder with `marker`, once complete."""
        if storage_options is not None or "://" in str(path):
            raise MisconfigurationException(
                f"Every rank writes its own part of a sharded checkpoint, so {path} must be a plain path, without"
                " `storage_options`, on a file system that all ranks share."
            )
        target = Path(self.broadcast(os.path.abspath(path)))
        partial, previous = (target.with_name(f".{target.name}.{state}") for state in ("partial", "previous"))
        if target.is_dir() and any(target.iterdir()) and not (target / marker).exists():
            raise IsADirectoryError(f"{target} holds something other than such a checkpoint. Choose another path.")
        if self.is_global_zero:
            _remove(partial)
            partial.mkdir(parents=True)
        self.barrier()
        yield partial
        self.barrier()
        if self.is_global_zero:
            if os.path.lexists(target):
                _remove(previous)
                target.rename(previous)
            partial.rename(target)
            _remove(previous)
        self.barrier()


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
