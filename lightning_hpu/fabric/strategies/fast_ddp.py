"""Fast DDP under Fabric."""

from datetime import timedelta
from typing import Any, ClassVar

import torch

from lightning_hpu._core.parallel.fast_ddp.parallelism import FastDDP
from lightning_hpu.config import GaudiConfig

from .._lightning import (
    Accelerator,
    CheckpointIO,
    ClusterEnvironment,
    DDPStrategy,
    Precision,
    default_pg_timeout,
)
from .card_hooks import CardHooks
from .rank_hooks import RankHooks


class HPUFastDDPStrategy(CardHooks, RankHooks, DDPStrategy):
    """Averages each model's gradients in a few flat slices.

    Args:
        wire_dtype: The type in which gradients travel: `torch.float32`, or `torch.bfloat16` for half the bytes.
        broadcast_buffers: Give every rank the buffers of rank 0 after each optimizer step.
        overlap: Start averaging each slice as soon as the backward pass has made its gradients.
    """

    strategy_name = "hpu_fast_ddp"
    variants: ClassVar[dict[str, dict[str, Any]]] = {"fast_ddp": {}}

    def __init__(
        self,
        accelerator: Accelerator | None = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: ClusterEnvironment | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision: Precision | None = None,
        *,
        process_group_backend: str | None = None,
        timeout: timedelta | None = default_pg_timeout,
        wire_dtype: torch.dtype = torch.float32,
        broadcast_buffers: bool = True,
        overlap: bool = True,
        gaudi_config: GaudiConfig | str | None = None,
    ) -> None:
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
        self.parallelism = FastDDP(
            self.runtime, wire_dtype, broadcast_buffers=broadcast_buffers, overlap=overlap, by_model=True
        )
