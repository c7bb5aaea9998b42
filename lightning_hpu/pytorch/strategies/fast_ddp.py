"""Data parallelism without a wrapper around the model, for any device."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_hpu._core import bridge, connector
from lightning_hpu._core.distributed import replicas
from lightning_hpu._core.parallel.fast_ddp.averager import GradientAverager, check_wire_dtype

from .._lightning import (
    Accelerator,
    CheckpointIO,
    ClusterEnvironment,
    DDPStrategy,
    Precision,
    default_pg_timeout,
    is_overridden,
)
from .card_hooks import CardHooks
from .rank_hooks import RankHooks


class FastDDPStrategy(DDPStrategy):
    """Keeps gradients in one flat buffer and averages it once per optimizer step.

    Args:
        wire_dtype: The type in which gradients travel: `torch.float32`, or `torch.bfloat16` for half the bytes.
        broadcast_buffers: Give every rank the buffers of rank 0, as DDP does: the saved ones before each optimizer
            step, and all of them before validation and after training.
        overlap: Average a large buffer in a few slices, each as soon as the backward pass has filled it.
        start_method: How the ranks start: `"popen"` runs the script again, and the others are `multiprocessing`'s.
    """

    strategy_name = "fast_ddp"

    # The hooks of `RankHooks` that suit any device.
    _configure_launcher = RankHooks._configure_launcher
    reduce: Any = RankHooks.reduce
    on_train_end = RankHooks.on_train_end

    def __init__(
        self,
        accelerator: Accelerator | None = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: ClusterEnvironment | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision_plugin: Precision | None = None,
        *,
        process_group_backend: str | None = None,
        timeout: timedelta | None = default_pg_timeout,
        wire_dtype: torch.dtype = torch.float32,
        broadcast_buffers: bool = True,
        overlap: bool = True,
        start_method: Literal["popen", "spawn", "fork", "forkserver"] = "popen",
    ) -> None:
        check_wire_dtype(wire_dtype)
        super().__init__(
            accelerator,
            parallel_devices,
            cluster_environment,
            checkpoint_io,
            precision_plugin,
            process_group_backend=process_group_backend,
            timeout=timeout,
            start_method=start_method,
        )
        self._gradients = GradientAverager(wire_dtype)
        self._wire_dtype, self._broadcast_buffers, self._overlap = wire_dtype, broadcast_buffers, overlap
        self._saved_buffers: replicas.SavedBuffers | None = None
        self._is_accumulating = False
        self._has_stepped = False

    @override
    def configure_ddp(self) -> None:
        assert self.model is not None
        replicas.broadcast(self.model, parameters=True)
        may_edit_gradients = is_overridden("backward", self.lightning_module)
        self._gradients = GradientAverager.for_model(
            self.model,
            self._wire_dtype,
            overlap=self._overlap and not may_edit_gradients,
            lazy=self.root_device.type == "hpu" and bridge.is_lazy(),
        )
        if self._broadcast_buffers:
            self._saved_buffers = replicas.SavedBuffers(self.model)

    @override
    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        before, self._is_accumulating = self._is_accumulating, True
        try:
            yield
        finally:
            self._is_accumulating = before

    @override
    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Tensor:
        # As Lightning's, but gradients are averaged before the `on_after_backward` hooks, which may clip them.
        model, precision = self.lightning_module, self.precision_plugin
        assert model is not None
        self.pre_backward(closure_loss)
        closure_loss = precision.pre_backward(closure_loss, model)
        surely_last = model.automatic_optimization and not self._is_accumulating
        self._gradients.before_backward(self.optimizers, surely_last=surely_last)
        precision.backward(closure_loss, model, optimizer, *args, **kwargs)
        if not self._is_accumulating:
            self._gradients.after_backward(surely_last=surely_last)
        closure_loss = precision.post_backward(closure_loss, model)
        self.post_backward(closure_loss)
        return closure_loss

    @override
    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        def closure_then_average() -> Any:
            loss = closure()
            self._gradients.before_step(optimizer, self.optimizers)
            return loss

        averaging = replicas.with_one_loss(closure_then_average, optimizer, self.reduce)
        output = super().optimizer_step(optimizer, averaging, model, **kwargs)
        self._gradients.after_step(optimizer)
        self._has_stepped = True
        return output

    @override
    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if self._has_stepped and self._saved_buffers:
            self._has_stepped = False
            self._saved_buffers.broadcast()

    def share_buffers(self) -> None:
        assert self.model is not None
        if self._broadcast_buffers:
            replicas.broadcast(self.model)

    def explain(self, error: Exception) -> str | None:
        if not (isinstance(error, AttributeError) and error.obj is self.model and error.name in ("no_sync", "module")):
            return None
        return (
            f"Fast DDP does not wrap the model, so `trainer.model` is the LightningModule and has no `{error.name}`."
            ' `trainer.strategy.block_backward_sync()` does what `no_sync()` does. Or use `strategy="ddp"`.'
        )

    @override
    def teardown(self) -> None:
        self._gradients.release()
        self._saved_buffers = None
        super().teardown()

    @classmethod
    @override
    def register_strategies(cls, strategy_registry: Any) -> None:
        connector.register(strategy_registry, cls)


class HPUFastDDPStrategy(CardHooks, FastDDPStrategy):
    """Fast DDP on Gaudi. It takes `gaudi_config` and the arguments of `FastDDPStrategy`."""

    strategy_name = "hpu_fast_ddp"

    # The hooks of `RankHooks` that need HCCL.
    setup_distributed = RankHooks.setup_distributed
    barrier = RankHooks.barrier

    @override
    def teardown(self) -> None:
        self._gradients.release()  # while the parameters are those on the card
        super().teardown()
