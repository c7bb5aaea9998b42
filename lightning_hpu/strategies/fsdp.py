"""PyTorch's FSDP2 on Gaudi."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

import torch
import torch.distributed as dist
from lightning.fabric.plugins import ClusterEnvironment
from lightning.fabric.plugins.collectives.torch_collective import default_pg_timeout
from lightning.fabric.utilities.device_dtype_mixin import _update_properties
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.fabric.utilities.types import _PATH
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.plugins import CheckpointIO, Precision
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffload, CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, ShardingStrategy
from torchmetrics import Metric
from typing_extensions import override

from lightning_hpu import bridge
from lightning_hpu.checkpoint import HPUCheckpointIO
from lightning_hpu.config import GaudiConfig
from lightning_hpu.strategies import fsdp_checkpoint, fsdp_model, shards
from lightning_hpu.strategies.fsdp_model import Policy
from lightning_hpu.strategies.sharded import ShardedStrategy
from lightning_hpu.strategies.sharded_precision import HPUFSDPPrecision

_SHARDING = ("FULL_SHARD", "SHARD_GRAD_OP", "HYBRID_SHARD")
_ROOT = "_fsdp_root"  # where a sharded LightningModule keeps its outermost unit, for the next Trainer


class HPUFSDPStrategy(ShardedStrategy):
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
    """

    strategy_name = "hpu_fsdp"
    _precision_class = HPUFSDPPrecision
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
    ) -> None:
        if mixed_precision is not None:
            raise MisconfigurationException('`mixed_precision` is not offered. Pass `precision="bf16-mixed"` instead.')
        self._sharding = getattr(sharding_strategy, "name", sharding_strategy)
        if self._sharding not in _SHARDING:
            raise MisconfigurationException(
                f"`sharding_strategy` is one of {_SHARDING}, but got {self._sharding!r}. For no sharding, use"
                ' `strategy="hpu_fast_ddp"`.'
            )
        if state_dict_type not in ("full", "sharded"):
            raise MisconfigurationException(f'`state_dict_type` is "full" or "sharded", but got {state_dict_type!r}.')
        super().__init__(
            accelerator,
            parallel_devices,
            cluster_environment,
            checkpoint_io,
            precision_plugin,
            process_group_backend=process_group_backend,
            timeout=timeout,
            gaudi_config=gaudi_config,
        )
        self._offloads = getattr(cpu_offload, "offload_params", cpu_offload)
        self._units = auto_wrap_policy
        self._recomputed = activation_checkpointing_policy or activation_checkpointing
        self._state_dict_type = state_dict_type
        self._forward_redirection = _run_inside_root  # type: ignore[assignment]
        self._mesh: DeviceMesh | None = None

    @override
    def _refused_switches(self) -> Mapping[str, str]:
        return {
            "use_hpu_graphs": "graphs need lazy mode and FSDP needs eager mode, where `torch_compile` serves",
            "use_fused_adam": "the fused kernel takes no sharded tensors",
            "use_fused_clip_norm": "the fused kernel would see the norm of one shard only",
        }

    @override
    def _check_switches(self) -> None:
        if bridge.is_lazy():
            raise MisconfigurationException(
                f"FSDP needs eager mode, but the bridge is in lazy mode. Start with {bridge.MODE}=0 or"
                ' `lightning-hpu run --eager`, or use `strategy="hpu_deepspeed_stage_3"`.'
            )
        super()._check_switches()

    # Set-up

    @override
    def setup_environment(self) -> None:
        super().setup_environment()
        if self._mesh is None and self._sharding == "HYBRID_SHARD":
            self._mesh = init_device_mesh("hpu", (self.num_nodes, self.num_processes), mesh_dim_names=("node", "card"))
        elif self._mesh is None:
            self._mesh = DeviceMesh.from_group(dist.distributed_c10d._get_default_group(), "hpu")
        assert self.lightning_module is not None
        self.lightning_module._device_mesh = self._mesh

    @contextmanager
    @override
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        """Not on the card, which may be too small for the whole model."""
        with torch.device("meta") if empty_init else nullcontext(), self.precision_plugin.tensor_init_context():
            yield

    @override
    def model_to_device(self) -> None:
        module: Any = self.lightning_module
        if _ROOT not in vars(module):
            vars(module)[_ROOT] = self._shard(module)
        self.model = vars(module)[_ROOT]
        # Before evaluating, Lightning broadcasts all that is not named here.
        self.model._ddp_params_and_buffers_to_ignore = [name for name, _ in self.model.named_parameters()]
        _update_properties(module, device=self.root_device)
        for part in module.modules():
            if isinstance(part, Metric):
                part.to(self.root_device)

    def _shard(self, module: nn.Module) -> Any:
        from torch.distributed._composable import checkpoint

        precision = self.precision_plugin.precision
        if precision == "bf16-true":
            module.to(torch.bfloat16)
        if self._recomputed is not None:
            for part in fsdp_model.matching(module, self._recomputed):
                checkpoint(part)
        mixed = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32, cast_forward_inputs=False)
        return fsdp_model.shard(
            module,
            self._units,
            mesh=self._mesh,
            reshard_after_forward=self._sharding != "SHARD_GRAD_OP",
            mp_policy=mixed if precision == "bf16-mixed" else MixedPrecisionPolicy(),
            # In eager mode the bridge refuses `pin_memory()` without a device.
            offload_policy=CPUOffloadPolicy(pin_memory=False) if self._offloads else OffloadPolicy(),
        )

    @override
    def configure_ddp(self) -> None:
        """FSDP averages the gradients."""

    # Steps. Between them `parameters()` are the shards, which are what the optimizer steps.

    @override
    def backward(self, closure_loss: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        assert self.lightning_module is not None
        if self.lightning_module.automatic_optimization:
            return super().backward(closure_loss, *args, **kwargs)
        # Still inside the step, so the root has yet to see the loss.
        return super().backward(self.model(lambda: closure_loss), *args, **kwargs)

    @override
    def optimizer_step(self, *args: Any, **kwargs: Any) -> Any:
        self.model.reshard()
        return super().optimizer_step(*args, **kwargs)

    @override
    def on_validation_end(self) -> None:
        self.model.reshard()

    on_test_end = on_predict_end = on_train_end = on_validation_end

    # Checkpoints

    @property
    @override
    def restore_checkpoint_after_setup(self) -> bool:
        return True

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: _PATH, storage_options: Any = None) -> None:
        if self._state_dict_type == "full":
            return self._save_file(checkpoint, filepath, storage_options)
        with self._checkpoint_folder(filepath, storage_options, marker=fsdp_checkpoint.META) as folder:
            rest = fsdp_checkpoint.write_shards(checkpoint, self.model.module, self.optimizers, folder)
            rest = shards.gather_on_rank_zero(rest)
            if self.is_global_zero:
                HPUCheckpointIO().save_checkpoint(rest, folder / fsdp_checkpoint.META)

    @override
    def load_checkpoint(self, checkpoint_path: _PATH, weights_only: bool | None = None) -> dict[str, Any]:
        path = self.broadcast(checkpoint_path)
        if not os.path.isdir(path):
            return self._load_file(path, weights_only)
        if not (meta := Path(path, fsdp_checkpoint.META)).is_file():
            raise FileNotFoundError(f"{path} has no {meta.name}, so it is no checkpoint of FSDP.")
        checkpoint = self._load_file(meta, weights_only)
        optimizers = self.optimizers if self.model.module.trainer.state.fn == "fit" else []
        fsdp_checkpoint.read_shards(checkpoint, self.model.module, optimizers, meta.parent)
        return checkpoint

    @override
    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        super().load_model_state_dict(fsdp_checkpoint.split(checkpoint, self.model.module, []), strict)

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        states = fsdp_checkpoint.split(checkpoint, None, self.optimizers)["optimizer_states"]
        for optimizer, state in zip(self.optimizers, states, strict=False):
            optimizer.load_state_dict(state)


def _run_inside_root(root: nn.Module, module: nn.Module, step: str, *args: Any, **kwargs: Any) -> Any:
    """The batch stays out of FSDP's sight, which would move to the card what was left on the host on purpose."""
    return root(lambda: getattr(module, step)(*args, **kwargs))
