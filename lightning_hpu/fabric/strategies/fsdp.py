"""PyTorch's FSDP2 on Gaudi."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any, ClassVar, Literal

import torch
from torch import nn
from torch.distributed.fsdp import CPUOffload, ShardingStrategy
from torch.optim import Optimizer
from typing_extensions import override

from lightning_hpu._core.checkpoints import PathLike
from lightning_hpu._core.parallel.fsdp import checkpoint as fsdp_checkpoint
from lightning_hpu._core.parallel.fsdp import sharder as fsdp
from lightning_hpu._core.parallel.fsdp.parallelism import FSDP
from lightning_hpu._core.parallel.fsdp.units import Policy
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
    variants: ClassVar[dict[str, dict[str, Any]]] = {"hpu_fsdp_cpu_offload": {"cpu_offload": True}}
    precision_class = HPUFSDPPrecision
    parallelism: FSDP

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
        self.parallelism.save(checkpoint, state, path, self.checkpoint_io, storage_options)

    @override
    def load_checkpoint(
        self, path: PathLike, state: Any = None, strict: bool = True, weights_only: bool | None = None
    ) -> dict[str, Any]:
        read_file = partial(load_mapped, self.checkpoint_io)
        checkpoint = self.parallelism.load(self.broadcast(path), state, read_file, weights_only)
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

    @staticmethod
    @override
    def adapt_optimizer_state(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        return fsdp_checkpoint.split(saved, optimizer)
