"""What every HPU strategy does: take a card, end graphs at step boundaries, and apply the switches."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.fabric.utilities.apply_func import _TransferableDataType
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.plugins import CheckpointIO
from lightning.pytorch.plugins.io.wrapper import _WrappingCheckpointIO
from lightning.pytorch.profilers import PyTorchProfiler
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from typing_extensions import override

from lightning_hpu import bridge, config, optim, profiler
from lightning_hpu._core import foreach, kernels, parameters
from lightning_hpu.accelerator import HPUAccelerator
from lightning_hpu.checkpoint import HPUCheckpointIO
from lightning_hpu.compilation import CompiledRegions
from lightning_hpu.config import GaudiConfig
from lightning_hpu.graphs import GraphCache
from lightning_hpu.precision import HPUPrecisionPlugin
from lightning_hpu.strategies import loops


class HPUStrategy(Strategy):
    """A mixin: it goes before one of Lightning's strategies in the list of bases."""

    _precision_class: Any = HPUPrecisionPlugin
    _user_moves_batches = False

    def __init__(self, *args: Any, gaudi_config: GaudiConfig | str | None = None, **kwargs: Any) -> None:
        self.gaudi_config = config.resolve(gaudi_config)
        config.export_autocast_lists(self.gaudi_config, os.environ, too_late=bridge.is_loaded())
        super().__init__(*args, **kwargs)
        self._speed_up: GraphCache | CompiledRegions | None = None
        self._optimizer_hooks: list[RemovableHandle] = []

    def _check_switches(self) -> None:
        config.check_against_bridge(self.gaudi_config)

    @property
    @override
    def checkpoint_io(self) -> CheckpointIO:
        if self._checkpoint_io is None:
            self._checkpoint_io = HPUCheckpointIO()
        elif isinstance(self._checkpoint_io, _WrappingCheckpointIO):
            self._checkpoint_io.checkpoint_io = HPUCheckpointIO()  # takes effect only if it wraps none yet
        return self._checkpoint_io

    @checkpoint_io.setter
    def checkpoint_io(self, io: CheckpointIO) -> None:
        self._checkpoint_io = io

    @override
    def setup_environment(self) -> None:
        assert isinstance(self.accelerator, HPUAccelerator)
        self.accelerator._choose_card(getattr(self, "local_rank", 0), getattr(self, "num_processes", 1))
        super().setup_environment()

    @override
    def setup(self, trainer: pl.Trainer) -> None:
        switches, model = self.gaudi_config, trainer.lightning_module
        kernels.configure(kernels.Settings(switches.use_fused_attention, switches.autocast_policy == "safe"))
        super().setup(trainer)
        loops.log_outside_autocast(trainer)
        if switches.torch_compile or model._compiler_ctx is not None:
            loops.evaluate_without_inference_mode(trainer)  # under which the bridge fails to compile some models
        if isinstance(given := getattr(trainer, "profiler", None), PyTorchProfiler):
            profiler.repair_export(given.profiler)
        owners = model, getattr(trainer, "datamodule", None)
        self._user_moves_batches = any(is_overridden("transfer_batch_to_device", owner) for owner in owners)
        if switches.use_torch_autocast and self.precision_plugin.precision == "32-true":
            rank_zero_warn('The Gaudi config expects autocast, but this run is float32. Pass `precision="bf16-mixed"`.')
        if isinstance(self.precision_plugin, HPUPrecisionPlugin):
            self.precision_plugin._fuse_clipping = switches.use_fused_clip_norm
        if switches.torch_compile:
            self._speed_up = CompiledRegions(model)
        elif graphs := switches.use_hpu_graphs:
            self._speed_up = GraphCache(
                model, training=graphs != "inference", inference=graphs != "training", limit=switches.max_hpu_graphs
            )
        bridge.mark_step()

    @override
    def model_to_device(self) -> None:
        if bridge.is_lazy():
            assert self.lightning_module is not None
            parameters.require_initialized(self.lightning_module)
            parameters.move(self.lightning_module, self.root_device)
        else:
            super().model_to_device()  # type: ignore[safe-super]

    def speed_up(self, module: nn.Module) -> None:
        """Graph or compile, as the switches say, a module that the LightningModule calls but does not contain.

        One step of a decoding loop is such a module. This lasts until the current `fit`, `predict` or the like ends.
        """
        if self._speed_up is not None:
            self._speed_up.add(module)

    @override
    def setup_optimizers(self, trainer: pl.Trainer) -> None:
        super().setup_optimizers(trainer)
        if self.gaudi_config.use_fused_adam:
            optim.fuse_adamw(self.optimizers)
        for optimizer in self.optimizers:
            self._optimizer_hooks += foreach.step_with(optimizer, trainer.lightning_module)
        if self.gaudi_config.use_fused_clip_norm and trainer.gradient_clip_algorithm == "value":
            raise MisconfigurationException("`use_fused_clip_norm` clips by norm. Turn it off to clip by value.")

    @override
    def teardown(self) -> None:
        self._undo_switches()
        model = self.lightning_module
        if model is not None and bridge.is_lazy() and not all(parameter.is_cpu for parameter in model.parameters()):
            parameters.move(model, torch.device("cpu"))  # Lightning's `cpu()` would untie them
        super().teardown()

    def _undo_switches(self) -> None:
        if self._speed_up is not None:
            self._speed_up.remove()
            self._speed_up = None
        optim.unfuse_adamw(self.optimizers)
        while self._optimizer_hooks:
            self._optimizer_hooks.pop().remove()
        kernels.configure(kernels.Settings())

    @override
    def batch_to_device(self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        if not (self._user_moves_batches or self.gaudi_config.non_blocking_data_copy):
            # Lightning never waits for the copy, but the bridge may read the source long after the call has returned.
            batch = _with_tensors_on(device or self.root_device, batch)
        return super().batch_to_device(batch, device, dataloader_idx)

    # Step boundaries. In lazy mode the card starts only at a boundary, and a graph that repeats is compiled once.

    @override
    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_start(batch, batch_idx)
        bridge.mark_step()  # keeps what logging and callbacks left behind out of the model's graph

    @override
    def backward(self, *args: Any, **kwargs: Any) -> Tensor:
        if not torch.is_autocast_enabled("hpu"):
            return super().backward(*args, **kwargs)
        with torch.autocast("hpu", enabled=False):  # `manual_backward` is called within the step
            return super().backward(*args, **kwargs)

    @override
    def pre_backward(self, closure_loss: Tensor) -> None:
        if self.gaudi_config.pipelining_fwd_bwd:
            bridge.mark_step()
        super().pre_backward(closure_loss)

    @override
    def post_backward(self, closure_loss: Tensor) -> None:
        super().post_backward(closure_loss)
        bridge.mark_step()

    @override
    def optimizer_step(self, *args: Any, **kwargs: Any) -> Any:
        output = super().optimizer_step(*args, **kwargs)
        bridge.mark_step()
        return output

    @override
    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        with _own_graph():
            return super().validation_step(*args, **kwargs)

    @override
    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        with _own_graph():
            return super().test_step(*args, **kwargs)

    @override
    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        with _own_graph():
            return super().predict_step(*args, **kwargs)

    # Checkpoints

    @override
    def lightning_module_state_dict(self) -> dict[str, Any]:
        """Tied weights become one object, so that they stay tied on their way to the CPU."""
        state = super().lightning_module_state_dict()
        assert self.lightning_module is not None
        first: dict[int, Any] = {}
        for name, parameter in self.lightning_module.named_parameters(remove_duplicate=False):
            if name in state:
                state[name] = first.setdefault(id(parameter), state[name])
        return state

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        states = map(optim.convert_step_counts, checkpoint["optimizer_states"], self.optimizers)
        super().load_optimizer_state_dict({**checkpoint, "optimizer_states": list(states)})

    @classmethod
    @override
    def register_strategies(cls, strategy_registry: Any) -> None:
        strategy_registry.register(cls.strategy_name, cls, description=cls.__doc__, override=True)  # type: ignore[attr-defined]


def _with_tensors_on(device: torch.device, batch: Any) -> Any:
    """An object with a `to` of its own is left for Lightning to call."""
    return apply_to_collection(batch, _TransferableDataType, lambda x: x.to(device) if isinstance(x, Tensor) else x)


@contextmanager
def _own_graph() -> Iterator[None]:
    bridge.mark_step()
    yield
    bridge.mark_step()
