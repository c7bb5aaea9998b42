"""The order of a run under ZeRO."""

import os
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_hpu._core.checkpoints import PathLike
from lightning_hpu._core.parallel import folders, shards
from lightning_hpu._core.parallel.ranks import SharingBuffers
from lightning_hpu._core.parallel.zero import adam, mixed, setup, weights
from lightning_hpu._core.parallel.zero.config import offload_device, stage_of
from lightning_hpu._core.parallel.zero.gradients import WholeGradients
from lightning_hpu._core.parallel.zero.guard import PartitionGuard
from lightning_hpu._core.parallel.zero.training import Training
from lightning_hpu._core.runtime import Runtime


class ZeRO(SharingBuffers):
    """Trains through DeepSpeed's engine. `config` is DeepSpeed's, and `remote_device` that of its `zero.Init`."""

    name = "ZeRO"
    averages_strays = False

    def __init__(self, runtime: Runtime, config: dict[str, Any], remote_device: str | None) -> None:
        super().__init__(runtime)
        if "nvme" in (remote_device, offload_device(config, "optimizer"), offload_device(config, "param")):
            raise MisconfigurationException('DeepSpeed has no NVMe offload on Gaudi. Offload to "cpu" instead.')
        self.config, self._remote_device = config, remote_device
        self._wrapper: nn.Module | None = None  # the engine calls the model, so this only shares its buffers
        self._engine: Any = None  # that of the current run
        self._training: Training | None = None  # the last engine with an optimizer

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_wrapper": None, "_engine": None, "_training": None}

    @property
    @override
    def traits(self) -> list[str]:
        traits = [*super().traits, "ZeRO"]
        if stage_of(self.config) == 3:
            traits += ["ZeRO 3", "sharded weights"]
        if "optimizer" in self.config:
            traits.append("ZeRO with a configured optimizer")
        if offload_device(self.config, "optimizer"):
            traits.append("ZeRO with an offloaded optimizer")
        return traits

    # Set-up

    @contextmanager
    def building(self, dtype: torch.dtype) -> Iterator[None]:
        """At stage 3, partition each layer as it is created."""
        if self.shards_weights:
            with setup.partitioning(self.config, self._remote_device, dtype):
                yield
        else:
            yield

    def prepare(self, module: nn.Module, dtype: torch.dtype) -> None:
        """Give the weights the engine's type, and put them on the card or into the partitions of stage 3."""
        for parameter in module.parameters():
            mixed.cast(parameter, dtype)
        if self.shards_weights:
            setup.partition(module, self.config, self._remote_device)
        self.move_to_card(module)
        self._wrapper = self.wrap(module)
        if self.runtime.precision not in ("32-true", "bf16-true"):
            self.runtime.keep_until_undone(mixed.normalising_in_float32(module))

    def take_optimizer(self, optimizers: Sequence[Optimizer], schedulers: Sequence[Any]) -> Optimizer:
        """Refuse what the engine cannot take, and return the one optimizer with the switches applied."""
        setup.check_optimizers(optimizers, schedulers, is_zero=stage_of(self.config) > 0)
        self.check_classes(type(optimizers[0]).__mro__)
        self.runtime.check_optimizers(optimizers)
        self.runtime.fuse(optimizers[0])
        return optimizers[0]

    def start_training(self, engine: Any, *, caller_clips: bool) -> None:
        """Take over an engine with an optimizer. Unless `caller_clips`, the config's limit holds in every step."""
        self._engine, self._training = engine, Training(engine, 0 if caller_clips else engine.gradient_clipping())
        self.runtime.keep_until_undone(self._training.attached())
        if "optimizer" in self.config:
            adam.accept_fused_state(engine.basic_optimizer)
        self._guard_partitions(engine.module)

    def start_evaluation(self, module: nn.Module) -> nn.Module:
        """Return what calls the model. Only stage 3 needs an engine for that."""
        import deepspeed

        if not self.shards_weights:
            return module
        config = {key: value for key, value in self.config.items() if key not in ("optimizer", "scheduler")}
        engine: nn.Module = deepspeed.initialize(Namespace(device_rank=0), module, config=config)[0]
        self._engine = engine
        self._guard_partitions(module)
        return engine

    def _guard_partitions(self, module: nn.Module) -> None:
        if self.shards_weights:
            shards.accept_whole_weights(module)
            self.runtime.keep_until_undone(PartitionGuard(module))

    # A step. The engine averages within its backward pass, and `Training` stands around its step.

    @property
    def gradients(self) -> WholeGradients:
        """The way into the engine's backward pass, and the context in which `parameter.grad` is filled in."""
        assert self._training is not None
        return self._training.gradients

    def start_batch(self, *, ends_step: bool) -> None:
        """Tell the engine whether a step follows. Its own count would run on across epochs, and restart on resuming."""
        self._engine.set_gradient_accumulation_boundary(ends_step)

    @override
    def clip_by_norm(  # type: ignore[override]
        self, optimizer: Optimizer, weights: Iterable[Tensor], max_norm: float
    ) -> None:
        """Clip the optimizer's gradients. No norm is known yet, since the engine does so as it steps."""
        self.gradients.clip_by_norm(max_norm)

    @override
    def clip_by_value(self, optimizer: Optimizer, weights: Iterable[Tensor], limit: float) -> None:
        self.gradients.clip_by_value(limit)

    @override
    def release(self) -> None:
        engine, self._engine, self._wrapper = self._engine, None, None
        if engine is not None:
            engine.empty_partition_cache()
            engine.destroy()  # or its hooks would fire beside those of the next engine
            if self._training is not None and self._training.engine is engine:
                self._training.edits.release()
        super().release()

    # Checkpoints

    def forget_training(self) -> None:
        """Let go of the last optimizer's state, when new weights or a new optimizer outdate it."""
        self._training = None

    def save(
        self, module: nn.Module, checkpoint: dict[str, Any], path: PathLike, io: Any, options: Any, *, frozen: bool
    ) -> None:
        """Write DeepSpeed's folder, with `frozen` weights or without. With no optimizer's state, `io` writes a file."""
        checkpoint["state_dict"].update(weights.with_partitioned(checkpoint["state_dict"], module))
        training = self._training
        if not checkpoint.get("optimizer_states") or training is None or training.engine.module is not module:
            checkpoint.pop("optimizer_states", None)
            folders.save_whole(io, checkpoint, path, options)
            return
        training.edits.take()
        with folders.new_folder(path, options, marker=weights.MARKER) as folder:
            weights.write(training.engine, checkpoint, folder, exclude_frozen=not frozen)

    def resume(self, path: PathLike, weights_only: bool | None) -> dict[str, Any]:
        """Restore the running engine from its folder, and return the checkpoint."""
        if os.path.isfile(path):
            raise MisconfigurationException(
                f"{path} is a single file, but DeepSpeed resumes from the folder that it wrote. To take the weights"
                " and the progress from it and restart the optimizer, pass `load_full_weights=True` to the strategy."
            )
        return weights.resume(self._engine, Path(path), weights_only=weights_only)

    def read(
        self, path: PathLike, weights_only: bool | None, read_file: Callable[[], dict[str, Any]]
    ) -> dict[str, Any]:
        """Return the checkpoint in a folder or a file, to be loaded before an engine exists."""
        self.forget_training()
        return weights.read(Path(path), lazily=True, weights_only=weights_only) if os.path.isdir(path) else read_file()
