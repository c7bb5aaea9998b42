"""PyTorch's FSDP2 on Gaudi."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffload, ShardingStrategy
from torch.optim import Optimizer
from typing_extensions import override

from lightning_hpu._core import torch_internals
from lightning_hpu._core.checkpoints import PathLike
from lightning_hpu._core.parallel import folders as checkpoints
from lightning_hpu._core.parallel.fsdp import checkpoint as fsdp_checkpoint
from lightning_hpu._core.parallel.fsdp import sharder as fsdp
from lightning_hpu._core.parallel.fsdp.checkpoint import Part
from lightning_hpu._core.parallel.fsdp.guard import ShardGuard
from lightning_hpu._core.parallel.fsdp.parallelism import FSDP
from lightning_hpu._core.parallel.fsdp.units import Policy
from lightning_hpu.config import GaudiConfig

from .. import _internals
from .._internals import averaging
from .._lightning import (
    Accelerator,
    CheckpointIO,
    ClusterEnvironment,
    DDPStrategy,
    Precision,
    Trainer,
    default_pg_timeout,
    load_mapped,
    update_properties,
)
from ..plugins import HPUFSDPPrecision
from .card_hooks import CardHooks
from .rank_hooks import HCCLHooks


class HPUFSDPStrategy(CardHooks, HCCLHooks, DDPStrategy):
    """Shards weights, gradients and optimizer state over the cards with FSDP2. Eager mode only.

    Args:
        cpu_offload: Keep the shards, and step the optimizer, on the host.
        mixed_precision: Not offered: `Trainer(precision=...)` sets the types.
        auto_wrap_policy: The modules whose weights are gathered together: a set of classes, or a policy of
            `torch.distributed.fsdp.wrap`. By default, the blocks that a `ModuleList` or `Sequential` repeats.
        activation_checkpointing: The former name of `activation_checkpointing_policy`.
        activation_checkpointing_policy: The modules to run again in the backward pass, given in the same way.
        sharding_strategy: `"FULL_SHARD"`; `"SHARD_GRAD_OP"` keeps weights gathered from the forward to the backward
            pass; `"HYBRID_SHARD"` shards within each node and replicates across nodes.
        state_dict_type: `"full"` saves an ordinary file from rank 0; `"sharded"` a folder that all ranks write.
        start_method: How the ranks start: `"popen"` runs the script again, and the others are `multiprocessing`'s.
    """

    strategy_name = "hpu_fsdp"
    precision_class = HPUFSDPPrecision
    model: Any

    def __init__(
        self,
        accelerator: Accelerator | None = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: ClusterEnvironment | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision_plugin: Precision | None = None,
        process_group_backend: str | None = None,
        timeout: timedelta | None = default_pg_timeout,
        cpu_offload: bool | CPUOffload | None = None,
        mixed_precision: Any = None,
        auto_wrap_policy: Policy | None = None,
        activation_checkpointing: type[nn.Module] | list[type[nn.Module]] | None = None,
        activation_checkpointing_policy: Policy | None = None,
        sharding_strategy: str | ShardingStrategy = "FULL_SHARD",
        state_dict_type: Literal["full", "sharded"] = "full",
        *,
        gaudi_config: GaudiConfig | str | None = None,
        start_method: Literal["popen", "spawn", "fork", "forkserver"] = "popen",
    ) -> None:
        recomputed = activation_checkpointing_policy or activation_checkpointing
        self._sharder = fsdp.Sharder(
            cpu_offload, mixed_precision, auto_wrap_policy, recomputed, sharding_strategy, state_dict_type
        )
        super().__init__(
            accelerator,
            parallel_devices,
            cluster_environment,
            checkpoint_io,
            precision_plugin,
            process_group_backend=process_group_backend,
            timeout=timeout,
            start_method=start_method,
            gaudi_config=gaudi_config,
        )
        self.parallelism = FSDP(self.runtime, self._sharder)
        self._wrapper: Any = None
        self._forward_redirection = _run_inside_root  # type: ignore[assignment]

    # Set-up

    @override
    def setup_environment(self) -> None:
        super().setup_environment()
        assert self.lightning_module is not None
        _internals.set_device_mesh(self.lightning_module, self._sharder.mesh)

    @contextmanager
    @override
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        with fsdp.init_context(empty_init), self.precision_plugin.tensor_init_context():
            yield

    @override
    def setup(self, trainer: Trainer) -> None:
        super().setup(trainer)
        # Buffers that FSDP allocates in inference mode could never be trained with.
        _internals.evaluate_without_inference_mode(trainer)
        precision: Any = self.precision_plugin
        precision.gradient_access = fsdp.WholeScalars()
        precision.is_manual = not trainer.lightning_module.automatic_optimization
        self.runtime.keep_until_undone(averaging.on_whole_weights(trainer, self.model.reshard_all))
        self.runtime.keep_until_undone(ShardGuard())
        # A backward pass of the user's own, as for a gradient penalty, leaves a graph that still needs the weights.
        self.model.reshard_after_backward(False)

    @override
    def model_to_device(self) -> None:
        module: Any = self.lightning_module
        self._wrapper = self.parallelism.wrap(module)
        self.model = self._wrapper.root
        torch_internals.exclude_parameters_from_broadcast(self.model)  # which Lightning makes before evaluating
        update_properties(module, device=self.root_device)

    @override
    def configure_ddp(self) -> None:
        """FSDP averages the gradients."""

    # Steps. Between them `parameters()` are the shards, which are what the optimizer steps.

    @override
    def backward(self, closure_loss: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        assert self.lightning_module is not None
        if not self.lightning_module.automatic_optimization:  # still inside the step, so the root has yet to see it
            closure_loss = self.model(lambda: closure_loss)
        with self.model.last_backward():
            return super().backward(closure_loss, *args, **kwargs)

    # Checkpoints

    @property
    @override
    def restore_checkpoint_after_setup(self) -> bool:
        return True

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: PathLike, storage_options: Any = None) -> None:
        if self._sharder.state_dict_type == "full":
            checkpoints.save_whole(self.checkpoint_io, checkpoint, filepath, storage_options)
        else:
            checkpoint = fsdp_checkpoint.copy_containers(checkpoint)
            fsdp_checkpoint.save_folder(checkpoint, self._parts(checkpoint, self.optimizers), filepath, storage_options)

    @override
    def load_checkpoint(self, checkpoint_path: PathLike, weights_only: bool | None = None) -> dict[str, Any]:
        path = self.broadcast(checkpoint_path)
        if not os.path.isdir(path):
            return load_mapped(self.checkpoint_io, path, weights_only)
        checkpoints.refuse_if_weights_only(path, weights_only)
        checkpoint = load_mapped(self.checkpoint_io, fsdp_checkpoint.meta_file(path), weights_only)
        optimizers = self.optimizers if self.model.module.trainer.state.fn == "fit" else []
        fsdp_checkpoint.read_shards(self._parts(checkpoint, optimizers), path)
        return checkpoint

    def _parts(self, checkpoint: dict[str, Any], optimizers: list[Optimizer]) -> Iterator[Part]:
        yield Part("state_dict", checkpoint["state_dict"], self.model.module)
        for number, (state, optimizer) in enumerate(
            zip(checkpoint.get("optimizer_states", ()), optimizers, strict=False)
        ):
            yield Part(f"optimizer_{number}", state, optimizer)

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            optimizer.load_state_dict(fsdp_checkpoint.split(state, optimizer))


def _run_inside_root(root: Any, module: nn.Module, step: str, *args: Any, **kwargs: Any) -> Any:
    output = root(lambda: getattr(module, step)(*args, **kwargs))
    if step != "training_step":  # no backward pass will
        root.reshard_all()
    return output
