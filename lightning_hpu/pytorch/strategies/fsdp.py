"""PyTorch's FSDP2 on Gaudi."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any, ClassVar, Literal

import torch
from torch import nn
from torch.distributed.fsdp import CPUOffload, ShardingStrategy
from typing_extensions import override

from lightning_hpu._core import torch_internals
from lightning_hpu._core.checkpoints import PathLike
from lightning_hpu._core.parallel.fsdp import checkpoint as fsdp_checkpoint
from lightning_hpu._core.parallel.fsdp import sharder as fsdp
from lightning_hpu._core.parallel.fsdp.guard import WholeScalars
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
    variants: ClassVar[dict[str, dict[str, Any]]] = {"hpu_fsdp_cpu_offload": {"cpu_offload": True}}
    precision_class = HPUFSDPPrecision
    model: Any
    parallelism: FSDP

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
        self.check_switches()  # again: `configure_model` has run since
        super().setup(trainer)
        # Buffers that FSDP allocates in inference mode could never be trained with.
        _internals.evaluate_without_inference_mode(trainer)
        precision: Any = self.precision_plugin
        precision.gradient_access = WholeScalars()
        precision.is_manual = not trainer.lightning_module.automatic_optimization
        self.runtime.keep_until_undone(averaging.on_whole_weights(trainer, self.model.reshard_all))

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

    # Checkpoints

    @property
    @override
    def restore_checkpoint_after_setup(self) -> bool:
        return True

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: PathLike, storage_options: Any = None) -> None:
        module, io = self.lightning_module, self.checkpoint_io
        self.parallelism.save_run(checkpoint, module, self.optimizers, filepath, io, storage_options)

    @override
    def load_checkpoint(self, checkpoint_path: PathLike, weights_only: bool | None = None) -> dict[str, Any]:
        module: Any = self.lightning_module
        path, optimizers = self.broadcast(checkpoint_path), self.optimizers if module.trainer.state.fn == "fit" else []
        return self.parallelism.load_run(
            path, module, optimizers, partial(load_mapped, self.checkpoint_io), weights_only
        )

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            optimizer.load_state_dict(fsdp_checkpoint.split(state, optimizer))


def _run_inside_root(root: Any, module: nn.Module, step: str, *args: Any, **kwargs: Any) -> Any:
    return root.run(lambda: getattr(module, step)(*args, **kwargs), trains=step == "training_step")
