"""Forwards the hooks of a step to the strategy's `Runtime`."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from lightning_hpu._core import cards, checkpoints, connector, optim
from lightning_hpu._core.layers import linear
from lightning_hpu._core.precision import without_autocast
from lightning_hpu._core.runtime import Runtime
from lightning_hpu.config import GaudiConfig

from .. import _internals
from .._internals import averaging, runs
from .._lightning import (
    PACKAGE,
    CheckpointIO,
    DDPStrategy,
    MisconfigurationException,
    PyTorchProfiler,
    Strategy,
    Trainer,
    WrappingCheckpointIO,
    is_overridden,
    pl,
)
from ..plugins import HPUCheckpointIO, HPUPrecisionPlugin
from ..profiler.profiler import repair_export


class CardHooks(Strategy):
    """It goes before one of Lightning's strategies in the list of bases."""

    precision_class: Any = HPUPrecisionPlugin

    def __init__(self, *args: Any, gaudi_config: GaudiConfig | str | None = None, **kwargs: Any) -> None:
        self.runtime = Runtime(gaudi_config)
        super().__init__(*args, **kwargs)

    @property
    def gaudi_config(self) -> GaudiConfig:
        return self.runtime.config

    @gaudi_config.setter
    def gaudi_config(self, gaudi_config: GaudiConfig | str | None) -> None:
        self.runtime.configure(gaudi_config)

    @property
    def refused_switches(self) -> Mapping[str, str]:
        """The reason for each switch that does not combine with this strategy."""
        return {}

    @property
    def refused_callbacks(self) -> Mapping[type, str]:
        """The reason and the remedy for each kind of callback that does not work under this strategy."""
        if not isinstance(self, DDPStrategy):
            return {}
        return {pl.callbacks.BatchSizeFinder: 'Lightning runs it on one card. Find the size under `"hpu_single"`'}

    @property
    def shards_weights(self) -> bool:
        """Whether calling a module gathers its weights, so that all ranks must make the same calls."""
        return False

    def check_switches(self) -> None:
        self.runtime.check(type(self).__name__, self.refused_switches)

    def use_modules(self, modules: list[int] | None) -> None:
        self.runtime.modules = modules

    def speed_up(self, module: nn.Module) -> None:
        """Graph or compile, as the switches say, a module that the LightningModule calls but does not contain.

        One step of a decoding loop is such a module. This lasts until the current `fit`, `predict` or the like ends.
        """
        self.runtime.speed_up(module)

    def convert_layers(self, module: nn.Module) -> None:
        """Apply FP8 and fused RMSNorm, if they are on, to a model that was built after the run had started."""
        self.runtime.convert_layers(module)

    @classmethod
    @override
    def register_strategies(cls, strategy_registry: Any) -> None:
        connector.register(strategy_registry, cls)

    # The start and the end of a run

    @property
    @override
    def root_device(self) -> torch.device:
        return cards.with_index(super().root_device)  # type: ignore[safe-super]

    @override
    def setup_environment(self) -> None:
        self.check_callbacks()
        self.take_card()
        super().setup_environment()
        self.announce()

    def announce(self) -> None:
        name = getattr(self, "strategy_name", type(self).__name__)
        self.runtime.announce(name, getattr(self, "world_size", 1), self.precision_plugin.precision)

    def check_callbacks(self) -> None:
        trainer: Any = _internals.attached_trainer(self.lightning_module)
        if trainer is None or trainer.state.fn != "fit":
            return
        averaging.require_whole_model(trainer)
        for callback in trainer.callbacks:
            for kind, reason in self.refused_callbacks.items():
                if isinstance(callback, kind):
                    raise MisconfigurationException(
                        f"{kind.__name__} does not work under {type(self).__name__}: {reason}."
                    )

    def take_card(self) -> None:
        self.check_switches()  # again: they may have changed since the Trainer was built
        self.runtime.take_card(getattr(self, "local_rank", 0), getattr(self, "num_processes", 1))

    @override
    def setup(self, trainer: Trainer) -> None:
        model, profiler = trainer.lightning_module, getattr(trainer, "profiler", None)
        connector.refuse_other_adapters([profiler], PACKAGE)
        keep_wide = getattr(self.precision_plugin, "keep_wide", ())
        linear.require_matches(model, keep_wide)
        self.runtime.use_precision(self.precision_plugin.precision, keep_wide)
        if isinstance(self.precision_plugin, HPUPrecisionPlugin):
            self.precision_plugin.bind(self.runtime)
        super().setup(trainer)
        self.runtime.apply(model)
        _internals.log_outside_autocast(trainer)
        self.runtime.keep_until_undone(runs.calling_when_the_host_waits(trainer, self.runtime.counters.check))
        if self.gaudi_config.torch_compile or _internals.is_compiled(model):
            _internals.evaluate_without_inference_mode(trainer)  # under which the bridge fails to compile some models
        if isinstance(profiler, PyTorchProfiler):
            repair_export(profiler.profiler)

    @override
    def model_to_device(self) -> None:
        assert self.lightning_module is not None
        self.runtime.move_to_card(self.lightning_module)

    @override
    def setup_optimizers(self, trainer: Trainer) -> None:
        super().setup_optimizers(trainer)
        self.runtime.check_optimizers(self.optimizers)
        self.runtime.check_clipping(by_l2_norm=trainer.gradient_clip_algorithm != "value")
        self.runtime.apply(trainer.lightning_module, self.optimizers)

    @override
    def teardown(self) -> None:
        self.runtime.undo()
        if trainer := _internals.attached_trainer(self.lightning_module):
            _internals.restore_logging(trainer)
        if self.shards_weights:  # the shards stay where they are, since they can be gathered only from there
            for part in ("cluster_environment", "precision_plugin", "accelerator", "checkpoint_io"):
                getattr(self, part).teardown()
            return
        if self.lightning_module is not None:
            self.runtime.move_to_host(self.lightning_module)
        super().teardown()

    # Steps

    @override
    def batch_to_device(self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        return self.runtime.move_batch(batch, partial(self._move_batch, device, dataloader_idx))

    def _move_batch(self, device: torch.device | None, dataloader_idx: int, batch: Any) -> Any:
        model = self.lightning_module
        owners = model, getattr(_internals.attached_trainer(model), "datamodule", None)
        if not any(is_overridden("transfer_batch_to_device", owner) for owner in owners):
            batch = self.runtime.copy_batch(batch, device or self.root_device)
        return super().batch_to_device(batch, device, dataloader_idx)

    @override
    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_start(batch, batch_idx)
        self.runtime.mark_step()  # keeps what logging and callbacks left behind out of the model's graph

    @override
    def backward(self, *args: Any, **kwargs: Any) -> Tensor:
        with without_autocast():  # `manual_backward` is called within the step
            return super().backward(*args, **kwargs)

    @override
    def pre_backward(self, closure_loss: Tensor) -> None:
        self.runtime.before_backward()
        super().pre_backward(closure_loss)

    @override
    def post_backward(self, closure_loss: Tensor) -> None:
        super().post_backward(closure_loss)
        self.runtime.mark_step()

    @override
    def optimizer_step(self, *args: Any, **kwargs: Any) -> Any:
        output = super().optimizer_step(*args, **kwargs)
        self.runtime.mark_step()
        return output

    @override
    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        with self.runtime.own_graph():
            return super().validation_step(*args, **kwargs)

    @override
    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        with self.runtime.own_graph():
            return super().test_step(*args, **kwargs)

    @override
    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        with self.runtime.own_graph():
            return super().predict_step(*args, **kwargs)

    # Checkpoints

    @property
    @override
    def checkpoint_io(self) -> CheckpointIO:
        if self._checkpoint_io is None:
            self._checkpoint_io = HPUCheckpointIO()
        elif isinstance(self._checkpoint_io, WrappingCheckpointIO):
            self._checkpoint_io.checkpoint_io = HPUCheckpointIO()  # takes effect only if it wraps none yet
        return self._checkpoint_io

    @checkpoint_io.setter
    def checkpoint_io(self, io: CheckpointIO) -> None:
        self._checkpoint_io = io

    @override
    def lightning_module_state_dict(self) -> dict[str, Any]:
        assert self.lightning_module is not None
        self.runtime.counters.check()
        return checkpoints.keep_ties(super().lightning_module_state_dict(), self.lightning_module)

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        states = map(optim.convert_step_counts, checkpoint["optimizer_states"], self.optimizers)
        super().load_optimizer_state_dict({**checkpoint, "optimizer_states": list(states)})
