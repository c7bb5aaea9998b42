"""Data parallelism without a wrapper around the model, for any device."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric.plugins import ClusterEnvironment
from lightning.fabric.plugins.collectives.torch_collective import default_pg_timeout
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.overrides.distributed import _sync_module_states
from lightning.pytorch.plugins import CheckpointIO, Precision
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer
from typing_extensions import override

from lightning_hpu.gradients import GradientAverager
from lightning_hpu.strategies.parallel import SupervisedStrategy

_BROADCAST_BYTES = 250 << 20


class FastDDPStrategy(SupervisedStrategy):
    """Keeps gradients in one flat buffer and averages it once per optimizer step.

    Args:
        wire_dtype: The type in which gradients travel: `torch.float32`, or `torch.bfloat16` for half the bytes.
        broadcast_buffers: Give every rank the buffers of rank 0, as DDP does: the saved ones before each optimizer
            step, and all of them before validation and after training.
        overlap: Average a large buffer in a few slices, each as soon as the backward pass has filled it.
    """

    strategy_name = "fast_ddp"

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
    ) -> None:
        if wire_dtype not in (torch.float32, torch.bfloat16):
            raise ValueError(f"`wire_dtype` is torch.float32 or torch.bfloat16, but got {wire_dtype!r}.")
        super().__init__(
            accelerator,
            parallel_devices,
            cluster_environment,
            checkpoint_io,
            precision_plugin,
            process_group_backend=process_group_backend,
            timeout=timeout,
        )
        self._gradients = GradientAverager(wire_dtype)
        self._wire_dtype, self._broadcast_buffers, self._overlap = wire_dtype, broadcast_buffers, overlap
        self._saved_buffers: list[tuple[nn.Module, str]] = []
        self._is_accumulating = False
        self._has_stepped = False

    @override
    def configure_ddp(self) -> None:
        assert self.model is not None
        _sync_module_states(self.model)
        self._gradients = self._averager(self.model)
        self._saved_buffers = [
            (module, name)
            for module in self.model.modules()
            for name, _ in module.named_buffers(recurse=False)
            if name not in module._non_persistent_buffers_set
        ]

    def _averager(self, model: nn.Module) -> GradientAverager:
        # Ranks that use different parameters would start their slices between different collectives of the model's.
        has_collectives = any(isinstance(module, nn.SyncBatchNorm) for module in model.modules())
        may_edit_gradients = is_overridden("backward", self.lightning_module)
        whole = not self._overlap or has_collectives or may_edit_gradients
        return GradientAverager(self._wire_dtype, whole=whole, forward_order=model.parameters())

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
            # L-BFGS branches on the loss, and the ranks must take the same branch.
            return self.reduce(loss.detach().clone()) if isinstance(optimizer, LBFGS) and loss is not None else loss

        output = super().optimizer_step(optimizer, closure_then_average, model, **kwargs)
        self._gradients.after_step(optimizer)
        self._has_stepped = True
        return output

    @override
    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if self._has_stepped and self._saved_buffers:
            self._has_stepped = False
            self._broadcast([module._buffers[name] for module, name in self._saved_buffers])

    @override
    def on_validation_start(self) -> None:
        assert self.model is not None
        self._broadcast(list(self.model.buffers()))

    @override
    def on_train_end(self) -> None:
        self.on_validation_start()

    def _broadcast(self, buffers: list[Any]) -> None:
        if self._broadcast_buffers and (present := [buffer.detach() for buffer in buffers if buffer is not None]):
            dist._broadcast_coalesced(dist.group.WORLD, present, _BROADCAST_BYTES, 0)  # type: ignore[arg-type]

    @override
    def teardown(self) -> None:
        self._gradients.release()
        self._saved_buffers = []
        super().teardown()

    @classmethod
    @override
    def register_strategies(cls, strategy_registry: Any) -> None:
        strategy_registry.register(cls.strategy_name, cls, description=cls.__doc__, override=True)
