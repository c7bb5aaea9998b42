"""Forwards Fabric's hooks to the strategy's parallelism and `Runtime`."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_hpu._core import checkpoints, clipping, optim, parameters
from lightning_hpu._core.parallel.wrapper import unwrap

from .._lightning import Strategy, move_data_to_device
from ..plugins import HPUPrecision
from .card import OnCard


class CardHooks(OnCard, Strategy):
    """Goes before one of Fabric's strategies in the list of bases."""

    precision_class: Any = HPUPrecision
    training_calls = 0  # grows with each backward pass and optimizer step, by which a loader learns that it trains
    ends_pass: Callable[[int], bool] | None = None  # lets `check` end a loader's pass, given its batches so far
    _is_announced = False

    # Set-up

    @override
    def setup_environment(self) -> None:
        self.take_card()
        super().setup_environment()
        self._announce_once()

    def _announce_once(self) -> None:
        if not self._is_announced:
            self._is_announced = True
            self.announce(self.precision.precision)

    @override
    def module_to_device(self, module: nn.Module) -> None:
        self.parallelism.move_to_card(module)

    @override
    def setup_module(self, module: nn.Module) -> Any:
        self.check_switches()  # again: they may have changed since Fabric was built
        self._announce_once()  # one card needs no `launch()`
        self.runtime.use_precision(self.precision.precision, getattr(self.precision, "keep_wide", ()))
        if isinstance(self.precision, HPUPrecision):
            self.precision.bind(self.runtime)
        wrapper = self.parallelism.wrap(module)
        self.runtime.apply(module)
        if getattr(self, "world_size", 1) > 1:
            self._count_bare_backward(module)
        return wrapper

    def _count_bare_backward(self, module: nn.Module) -> None:
        """Have `loss.backward()` count as a training call, though it passes no hook of the strategy."""
        reference = weakref.ref(self)

        def count(_: Tensor) -> None:
            if (strategy := reference()) is not None:
                strategy.training_calls += 1

        for parameter in module.parameters():
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(count)

    @override
    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        optimizer.register_load_state_dict_pre_hook(self.adapt_optimizer_state)
        parameters.update_optimizer(optimizer)
        self.parallelism.set_up_optimizer(optimizer)
        return optimizer

    @override
    def teardown(self) -> None:
        """Let go of the models and optimizers that were set up. Fabric never calls this, but a script may."""
        self.parallelism.release()
        super().teardown()

    # Steps

    @override
    def batch_to_device(self, batch: Any, device: torch.device | None = None) -> Any:
        device = device or self.root_device
        self.parallelism.note_batch(batch)
        return self.runtime.move_batch(
            batch, lambda given: move_data_to_device(self.runtime.copy_batch(given, device), device)
        )

    # Fabric forbids `loss.backward()` and `torch.autograd.grad` if it sees an override, and this one can be skipped.
    @functools.wraps(Strategy.backward)
    def backward(self, tensor: Tensor, module: nn.Module | None, *args: Any, **kwargs: Any) -> None:
        stock = super().backward
        self.training_calls += 1
        self.parallelism.backward(tensor, lambda loss: stock(loss, module, *args, **kwargs), averages_at_once=True)

    @override
    def clip_gradients_norm(
        self,
        module: nn.Module,
        optimizer: Optimizer,
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = True,
    ) -> Tensor:
        norm = self.parallelism.clip_by_norm(optimizer, self._to_clip(optimizer), max_norm, float(norm_type))
        return clipping.require_finite(norm) if error_if_nonfinite else norm

    @override
    def clip_gradients_value(self, module: nn.Module, optimizer: Optimizer, clip_val: float) -> None:
        self.parallelism.clip_by_value(optimizer, self._to_clip(optimizer), clip_val)

    def _to_clip(self, optimizer: Optimizer) -> Any:
        """Return the optimizer's parameters, with their gradients averaged and unscaled."""
        self.parallelism.average(optimizer)
        self.precision.unscale_gradients(optimizer)
        return self.precision.main_params(optimizer)

    @override
    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        stock, given = super().optimizer_step, kwargs.pop("closure", None)
        self.training_calls += 1
        self.runtime.check_optimizers(self.parallelism.optimizers)  # only now are they all known
        output = self.parallelism.step(
            optimizer, given, lambda closure: stock(optimizer, **kwargs, **({"closure": closure} if closure else {}))
        )
        self.parallelism.between_steps()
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
        """Return a saved state in the form in which this optimizer takes it."""
        return optim.convert_step_counts(saved, optimizer)
