"""PyTorch's FSDP2 on Gaudi."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffload, ShardingStrategy
from torch.optim import Optimizer
from typing_extensions import override

from lightning_hpu._core.checkpoints import PathLike
from lightning_hpu._core.parallel import folders as checkpoints
from lightning_hpu._core.parallel.fsdp import checkpoint as fsdp_checkpoint
from lightning_hpu._core.parallel.fsdp import sharder as fsdp
from lightning_hpu._core.parallel.fsdp.checkpoint import Part
from lightning_hpu._core.parallel.fsdp.parallelism import FSDP
from lightning_hpu._core.parallel.fsdp.units import Policy
from lightning_hpu._core.parallel.wrapper import unwrap
from lightning_hpu._core.torch_internals import tree_leaves
from lightning_hpu.config import GaudiConfig

from .._lightning import (
    Accelerator,
    CheckpointIO,
    ClusterEnvironment,
    DDPStrategy,
    Precision,
    Stateful,
    default_pg_timeout,
    validate_keys,
)
from ..plugins import HPUFSDPPrecision
from ..plugins.io_plugin import load_mapped
from .card_hooks import CardHooks
from .rank_hooks import RankHooks


class HPUFSDPStrategy(CardHooks, RankHooks, DDPStrategy):
    """Shards weights, gradients and optimizer state over the cards with FSDP2. Eager mode only.

    The arguments are those of the Trainer's `HPUFSDPStrategy`.
    """

    strategy_name = "hpu_fsdp"
    precision_class = HPUFSDPPrecision

    def __init__(
        self,
        accelerator: Accelerator | None = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: ClusterEnvironment | None = None,
        precision: Precision | None = None,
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
        checkpoint_io: CheckpointIO | None = None,
        gaudi_config: GaudiConfig | str | None = None,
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
            precision,
            process_group_backend,
            timeout,
            gaudi_config=gaudi_config,
        )
        self.parallelism = FSDP(self.runtime, self._sharder)

    @contextmanager
    @override
    def module_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        with fsdp.init_context(empty_init), self.precision.module_init_context():
            yield

    # Checkpoints

    @override
    def save_checkpoint(
        self,
        path: PathLike,
        state: dict[str, Any],
        storage_options: Any = None,
        filter: dict[str, Callable[[str, Any], bool]] | None = None,
    ) -> None:
        checkpoint = self._convert_stateful_objects_in_state(state, filter or {})
        if self._sharder.state_dict_type == "full":
            checkpoints.save_whole(self.checkpoint_io, checkpoint, path, storage_options)
        else:
            checkpoint = fsdp_checkpoint.copy_containers(checkpoint)
            fsdp_checkpoint.save_folder(checkpoint, _parts(checkpoint, state), path, storage_options)

    @override
    def load_checkpoint(
        self, path: PathLike, state: Any = None, strict: bool = True, weights_only: bool | None = None
    ) -> dict[str, Any]:
        path = self.broadcast(path)
        if os.path.isdir(path):
            checkpoint = self._read_folder(path, state, weights_only)
        else:
            checkpoint = load_mapped(self.checkpoint_io, path, weights_only)
        if isinstance(state, nn.Module | Optimizer):  # from `load_raw`
            checkpoint, state = {"": checkpoint}, {"": state}
        state = state or {}
        validate_keys(state.keys(), checkpoint.keys(), strict=strict)
        for name in [name for name in state if name in checkpoint]:
            if isinstance(state[name], nn.Module):
                self.load_module_state_dict(state[name], checkpoint.pop(name), strict)
            elif isinstance(state[name], Stateful):
                state[name].load_state_dict(checkpoint.pop(name))
            else:
                state[name] = checkpoint.pop(name)
        return checkpoint

    def _read_folder(self, folder: PathLike, state: Any, weights_only: bool | None) -> dict[str, Any]:
        """Sharded entries that `state` does not ask for are left out."""
        if not (state and isinstance(state, dict)):
            raise ValueError(
                f"{folder} is a sharded checkpoint, which loads only into the model that it fits:"
                ' `fabric.load(path, {"model": model})`.'
            )
        checkpoints.refuse_if_weights_only(folder, weights_only)
        checkpoint = load_mapped(self.checkpoint_io, fsdp_checkpoint.meta_file(folder), weights_only)
        fsdp_checkpoint.read_shards(_parts(checkpoint, state), folder)
        return {name: value for name, value in checkpoint.items() if name in state or not _lacks_values(value)}

    @staticmethod
    @override
    def adapt_optimizer_state(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        return fsdp_checkpoint.split(saved, optimizer)


def _parts(checkpoint: dict[str, Any], state: dict[str, Any]) -> Iterator[Part]:
    for name, owner in state.items():
        if name in checkpoint and isinstance(owner, nn.Module | Optimizer):
            yield Part(name, checkpoint[name], unwrap(owner) if isinstance(owner, nn.Module) else owner)


def _lacks_values(value: Any) -> bool:
    return any(isinstance(leaf, Tensor) and leaf.is_meta for leaf in tree_leaves(value))
