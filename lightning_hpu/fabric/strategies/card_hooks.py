"""Forwards the hooks of a step to the strategy's `Runtime`."""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_hpu._core import cards, checkpoints, clipping, optim, parameters
from lightning_hpu._core.precision import without_autocast
from lightning_hpu._core.runtime import Runtime
from lightning_hpu.config import GaudiConfig

from .._lightning import Strategy, TrainerCardHooks, move_data_to_device
from ..plugins import HPUPrecision
from .wrappers import unwrap


class CardHooks(Strategy):
    """It goes before one of Fabric's strategies in the list of bases."""

    precision_class: Any = HPUPrecision

    # These are the same as under the Trainer.
    gaudi_config = TrainerCardHooks.gaudi_config
    refused_switches = TrainerCardHooks.refused_switches
    shards_weights = TrainerCardHooks.shards_weights
    checkpoint_io = TrainerCardHooks.checkpoint_io
    check_switches = TrainerCardHooks.check_switches
    use_modules = TrainerCardHooks.use_modules
    take_card = TrainerCardHooks.take_card
    speed_up = TrainerCardHooks.speed_up

    def __init__(self, *args: Any, gaudi_config: GaudiConfig | str | None = None, **kwargs: Any) -> None:
        self.runtime = Runtime(gaudi_config)
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._is_announced = False
        super().__init__(*args, **kwargs)

    # Set-up

    @property
    @override
    def root_device(self) -> torch.device:
        return cards.with_index(super().root_device)  # type: ignore[safe-super]

    @override
    def setup_environment(self) -> None:
        self.take_card()
        super().setup_environment()
        self.announce()

    def announce(self) -> None:
        if not self._is_announced:
            self._is_announced = True
            name = getattr(self, "strategy_name", type(self).__name__)
            self.runtime.announce(name, getattr(self, "world_size", 1), self.precision.precision)

    @override
    def module_to_device(self, module: nn.Module) -> None:
        self.runtime.move_to_card(module)

    @override
    def setup_module(self, module: nn.Module) -> Any:
        self.check_switches()  # again: they may have changed since Fabric was built
        self.announce()  # one card needs no `launch()`
        self.runtime.use_precision(self.precision.precision, getattr(self.precision, "keep_wide", ()))
        wrapped = self.wrap(module)
        self.runtime.apply(module)
        return wrapped

    def wrap(self, module: nn.Module) -> nn.Module:
        return super().setup_module(module)

    @override
    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        optimizer.register_load_state_dict_pre_hook(self.adapt_optimizer_state)
        parameters.update_optimizer(optimizer)
        self.runtime.apply(optimizers=[optimizer])
        self._optimizers.add(optimizer)
        return optimizer

    @override
    def teardown(self) -> None:
        """Fabric never calls this. A script may, to let go of the models and optimizers that it has set up."""
        self.runtime.undo()
        super().teardown()

    # Steps

    @override
    def batch_to_device(self, batch: Any, device: torch.device | None = None) -> Any:
        device = device or self.root_device
        return self.runtime.move_batch(
            batch, lambda given: move_data_to_device(self.runtime.copy_batch(given, device), device)
        )

    # Fabric forbids `loss.backward()` and `torch.autograd.grad` if it sees an override, and this one can be skipped.
    @functools.wraps(Strategy.backward)
    def backward(self, tensor: Tensor, module: nn.Module | None, *args: Any, **kwargs: Any) -> None:
        self.runtime.before_backward()
        with without_autocast():
            super().backward(tensor, module, *args, **kwargs)
        self.runtime.mark_step()

    @override
    def clip_gradients_norm(
        self,
        module: nn.Module,
        optimizer: Optimizer,
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = True,
    ) -> Tensor:
        self.precision.unscale_gradients(optimizer)
        norm = self.runtime.clip_by_norm(optimizer, self.precision.main_params(optimizer), max_norm, float(norm_type))
        return clipping.require_finite(norm) if error_if_nonfinite else norm

    @override
    def clip_gradients_value(self, module: nn.Module, optimizer: Optimizer, clip_val: float) -> None:
        self.runtime.check_clipping(by_l2_norm=False)
        self.precision.unscale_gradients(optimizer)
        self.runtime.clip_by_value(optimizer, self.precision.main_params(optimizer), clip_val)

    @override
    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        self.runtime.check_optimizers(list(self._optimizers))  # only now are they all known
        output = super().optimizer_step(optimizer, **kwargs)
        self.runtime.mark_step()
        return output

    # Checkpoints

    @override
    def get_module_state_dict(self, module: nn.Module) -> dict[str, Any]:
        self.runtime.counters.check()
        return checkpoints.keep_ties(unwrap(module).state_dict(), unwrap(module))

    @override
    def load_module_state_dict(self, module: nn.Module, state_dict: dict[str, Any], strict: bool = True) -> None:
        unwrap(module).load_state_dict(state_dict, strict=strict)
        self.runtime.counters.watch(unwrap(module))

    @staticmethod
    def adapt_optimizer_state(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        return optim.convert_step_counts(saved, optimizer)
