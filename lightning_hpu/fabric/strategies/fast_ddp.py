"""Data parallelism over one flat buffer of gradients."""

import weakref
from datetime import timedelta
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_hpu._core import bridge
from lightning_hpu._core.distributed import replicas
from lightning_hpu._core.parallel.fast_ddp.averager import GradientAverager, check_wire_dtype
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
from .wrappers import SyncControl, Wrapper


class HPUFastDDPStrategy(CardHooks, RankHooks, DDPStrategy):
    """Keeps each model's gradients in one flat buffer, and averages it in place.

    Args:
        wire_dtype: The type in which gradients travel: `torch.float32`, or `torch.bfloat16` for half the bytes.
        broadcast_buffers: Give every rank the saved buffers of rank 0 after each optimizer step.
        overlap: Average a large buffer in a few slices, each as soon as the backward pass has filled it.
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
        check_wire_dtype(wire_dtype)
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
        self._wire_dtype, self._broadcast_buffers, self._overlap = wire_dtype, broadcast_buffers, overlap
        self._backward_sync_control = SyncControl()
        self._replicas: list[weakref.ref[_Replica]] = []

    @override
    def wrap(self, module: nn.Module) -> nn.Module:
        replicas.broadcast(module, parameters=True)
        averager = GradientAverager.for_model(module, self._wire_dtype, overlap=self._overlap, lazy=bridge.is_lazy())
        replica = _Replica(module, averager)
        self._replicas.append(weakref.ref(replica))
        return replica

    def _live_replicas(self) -> list["_Replica"]:
        return [replica for reference in self._replicas if (replica := reference()) is not None]

    @override
    def backward(self, tensor: Tensor, module: nn.Module | None, *args: Any, **kwargs: Any) -> None:
        # Of several models, as in a GAN, only some will step. So each is averaged when its gradients are first used.
        is_only_model = len(self._replicas) == 1
        live = self._live_replicas()
        for replica in live:
            replica.averager.before_backward([replica.weights], surely_last=is_only_model and replica.syncs)
        super().backward(tensor, module, *args, **kwargs)
        for replica in live:
            if replica.syncs:
                replica.averager.after_backward(surely_last=is_only_model)

    @override
    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        stepped = [replica for replica in self._live_replicas() if replica.weights.overlap_with(optimizer)]
        if kwargs.get("closure") is None:
            for replica in stepped:
                replica.averager.before_step(replica.weights, [replica.weights])
        output = super().optimizer_step(optimizer, **kwargs)
        if self._broadcast_buffers:
            for replica in stepped:
                replica.saved_buffers.broadcast()
        return output


class _Weights:
    """All of a model's parameters, laid out as an optimizer has them. DDP too averages those that none holds."""

    def __init__(self, module: nn.Module) -> None:
        self.param_groups = [{"params": list(module.parameters())}]
        self._ids = set(map(id, module.parameters()))

    def overlap_with(self, optimizer: Optimizer) -> bool:
        return any(id(parameter) in self._ids for group in optimizer.param_groups for parameter in group["params"])


class _Replica(Wrapper):
    def __init__(self, module: nn.Module, averager: GradientAverager) -> None:
        super().__init__()
        self.module, self.averager = module, averager
        self.weights: Any = _Weights(module)
        self.saved_buffers = replicas.SavedBuffers(module)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)
