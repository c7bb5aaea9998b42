"""Fast DDP under the Trainer, for any device."""

from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from typing import Any, Literal

import torch
from typing_extensions import override

from lightning_hpu._core.parallel.fast_ddp.parallelism import FastDDP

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
from .rank_hooks import HCCLHooks, RankHooks
from .step_hooks import StepHooks


class FastDDPStrategy(StepHooks, RankHooks, DDPStrategy):
    """Averages gradients in a few flat slices, once per optimizer step.

    Args:
        wire_dtype: The type in which gradients travel: `torch.float32`, or `torch.bfloat16` for half the bytes.
        broadcast_buffers: Give every rank the buffers of rank 0, as DDP does.
        overlap: Start averaging each slice as soon as the backward pass has made its gradients.
        start_method: How the ranks start: `"popen"` runs the script again, and the others are `multiprocessing`'s.
    """

    strategy_name = "fast_ddp"

    parallelism: FastDDP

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
        self.parallelism = FastDDP(
            self.runtime, wire_dtype, broadcast_buffers=broadcast_buffers, overlap=overlap, by_model=False
        )
        self._overlap = overlap
        self._wrapper: Any = None  # steps do not go through it, so `trainer.model` stays the LightningModule

    @override
    def configure_ddp(self) -> None:
        assert self.model is not None
        may_edit_gradients = is_overridden("backward", self.lightning_module)
        self.parallelism.overlap = self._overlap and not may_edit_gradients
        self._wrapper = self.parallelism.wrap(self.model)

    @override
    def block_backward_sync(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext() if self._wrapper is None else self._wrapper.no_sync()

    @override
    def explain(self, error: Exception) -> str | None:
        if not (isinstance(error, AttributeError) and error.obj is self.model and error.name in ("no_sync", "module")):
            return None
        return (
            f"Fast DDP does not wrap the model, so `trainer.model` is the LightningModule and has no `{error.name}`."
            ' `trainer.strategy.block_backward_sync()` does what `no_sync()` does. Or use `strategy="ddp"`.'
        )

    @override
    def teardown(self) -> None:
        self.parallelism.release()
        self._wrapper = None
        super().teardown()


class HPUFastDDPStrategy(CardHooks, FastDDPStrategy, HCCLHooks):
    """Fast DDP on Gaudi. It takes `gaudi_config` and the arguments of `FastDDPStrategy`."""

    strategy_name = "hpu_fast_ddp"
    parallelism: FastDDP
