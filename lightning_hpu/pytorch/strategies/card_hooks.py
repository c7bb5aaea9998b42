"""Forwards the Trainer's hooks that concern a card to the strategy's parallelism and `Runtime`."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from typing_extensions import override

from lightning_hpu._core import checkpoints, connector, optim

from .. import _internals
from .._internals import averaging, runs
from .._lightning import PACKAGE, OnCard, PyTorchProfiler, Trainer, is_overridden, pl
from ..plugins import HPUPrecisionPlugin
from ..profiler.profiler import repair_export
from .step_hooks import StepHooks


class CardHooks(OnCard, StepHooks):
    """Goes before one of Lightning's strategies in the list of bases."""

    precision_class: Any = HPUPrecisionPlugin

    # The start and the end of a run

    @override
    def setup_environment(self) -> None:
        self.check_callbacks()
        self.take_card()
        super().setup_environment()
        is_compiled = self.lightning_module is not None and _internals.is_compiled(self.lightning_module)
        self.announce(self.precision_plugin.precision, can_gain=not is_compiled)

    def check_callbacks(self) -> None:
        """Refuse those of Lightning's callbacks, and their subclasses, that cannot train under this strategy."""
        trainer: Any = _internals.attached_trainer(self.lightning_module)
        if trainer is not None and trainer.state.fn == "fit":
            averaging.require_whole_model(trainer)
            kinds = (kind for callback in trainer.callbacks for kind in type(callback).__mro__)
            self.parallelism.check_classes(kind for kind in kinds if kind.__module__.startswith(pl.__name__))

    @override
    def setup(self, trainer: Trainer) -> None:
        model, profiler = trainer.lightning_module, getattr(trainer, "profiler", None)
        connector.refuse_other_adapters([profiler], PACKAGE)
        self.runtime.use_precision(self.precision_plugin.precision, getattr(self.precision_plugin, "keep_wide", ()))
        if isinstance(self.precision_plugin, HPUPrecisionPlugin):
            self.precision_plugin.bind(self.parallelism)
        super().setup(trainer)
        self.runtime.apply(model)
        self.runtime.check_keep_wide()
        _internals.log_outside_autocast(trainer)
        self.runtime.keep_until_undone(runs.calling_when_the_host_waits(trainer, self.runtime.counters.check))
        if self.gaudi_config.torch_compile or _internals.is_compiled(model):
            _internals.evaluate_without_inference_mode(trainer)  # under which the bridge fails to compile some models
        if isinstance(profiler, PyTorchProfiler):
            repair_export(profiler.profiler)

    @override
    def model_to_device(self) -> None:
        assert self.lightning_module is not None
        self.parallelism.move_to_card(self.lightning_module)

    @override
    def setup_optimizers(self, trainer: Trainer) -> None:
        super().setup_optimizers(trainer)
        self.runtime.check_optimizers(self.optimizers)
        self.runtime.check_clipping(by_l2_norm=trainer.gradient_clip_algorithm != "value")
        self.runtime.apply(trainer.lightning_module)
        for optimizer in self.optimizers:
            self.parallelism.set_up_optimizer(optimizer)

    @override
    def teardown(self) -> None:
        self.parallelism.release()  # while the parameters are those on the card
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
        self.parallelism.note_batch(batch)
        return self.runtime.move_batch(batch, partial(self._move_batch, device, dataloader_idx))

    def _move_batch(self, device: torch.device | None, dataloader_idx: int, batch: Any) -> Any:
        model = self.lightning_module
        owners = model, getattr(_internals.attached_trainer(model), "datamodule", None)
        if not any(is_overridden("transfer_batch_to_device", owner) for owner in owners):
            batch = self.runtime.copy_batch(batch, device or self.root_device)
        return super().batch_to_device(batch, device, dataloader_idx)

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

    @override
    def lightning_module_state_dict(self) -> dict[str, Any]:
        assert self.lightning_module is not None
        self.runtime.counters.check()
        return checkpoints.keep_ties(super().lightning_module_state_dict(), self.lightning_module)

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        states = map(optim.convert_step_counts, checkpoint["optimizer_states"], self.optimizers)
        super().load_optimizer_state_dict({**checkpoint, "optimizer_states": list(states)})
