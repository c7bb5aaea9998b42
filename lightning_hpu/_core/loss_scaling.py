"""Loss scaling for float16 from ordinary operators. `torch.amp.GradScaler` uses two that the card lacks."""

import math
from collections.abc import Iterable
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lightning_hpu._core.parameters import of_optimizers
from lightning_hpu._core.update import clipping, graphs

_scaled_models: "WeakKeyDictionary[LossScaler, Iterable[nn.Module]]" = WeakKeyDictionary()


class LossScaler:
    """Has the methods, rules and saved state of `GradScaler`."""

    def __init__(self) -> None:
        self._state: dict[str, Any] = {
            "scale": 2.0**16,
            "growth_factor": 2.0,
            "backoff_factor": 0.5,
            "growth_interval": 2000,
            "_growth_tracker": 0,
        }
        self._applied = self.get_scale()  # to the present gradients; another optimizer's step may have changed it since
        self._unscaled: set[Optimizer] = set()
        self._overflowed: set[Optimizer] = set()
        self._has_skipped = self.is_stepping = False
        self._compiled = clipping.CompiledClipping("Unscaling the gradients")

    def get_scale(self) -> float:
        return float(self._state["scale"])

    def scale(self, loss: Tensor) -> Tensor:
        self._applied = self.get_scale()
        while self._unscaled:  # for clipping, and now more is added to them
            for gradient in _gradients(self._unscaled.pop()):
                gradient.detach().mul_(self._applied)
        return loss.float() * self._applied

    @torch.no_grad()
    def unscale_(self, optimizer: Optimizer) -> None:
        """Unscale the optimizer's gradients. A second call before the step does nothing."""
        if optimizer in self._unscaled:
            return
        self._unscaled.add(optimizer)
        # The one wait per step that float16 costs: the host must know whether to skip the step.
        if not self._divide(optimizer):
            self._overflowed.add(optimizer)

    def _divide(self, optimizer: Optimizer) -> bool:
        """Unscale the gradients, and tell whether all are finite."""
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        if clipping.suits(optimizer, parameters):
            self._compiled.multiply(parameters, graphs.upload(1 / self._applied))
            return math.isfinite(self._compiled.norm(parameters, 1).item())
        checks = [gradient.div_(self._applied).isfinite().all() for gradient in _gradients(optimizer)]
        return not checks or bool(torch.stack(checks).all())

    def step(self, optimizer: Optimizer, **kwargs: Any) -> Any:
        self.unscale_(optimizer)
        self._unscaled.remove(optimizer)
        if optimizer not in self._overflowed:
            self.is_stepping = True
            try:
                return optimizer.step(**kwargs)
            finally:
                self.is_stepping = False
        self._overflowed.remove(optimizer)
        self._has_skipped = True
        return None

    def refuse_other_steps(self, models: Iterable[nn.Module]) -> None:
        """Refuse any step on these models that does not go through `step`, since it would take scaled gradients."""
        _scaled_models[self] = models
        _watch_all_steps()

    def update(self) -> None:
        state = self._state
        state["_growth_tracker"] += 1
        if self._has_skipped:
            state.update(scale=state["scale"] * state["backoff_factor"], _growth_tracker=0)
        elif state["_growth_tracker"] >= state["growth_interval"]:
            state.update(scale=state["scale"] * state["growth_factor"], _growth_tracker=0)
        self._has_skipped = False

    def state_dict(self) -> dict[str, Any]:
        return dict(self._state)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._state.update(state_dict)


@cache
def _watch_all_steps() -> None:
    def check(optimizer: Optimizer, *_: Any) -> None:
        models = [model for scaler, its in _scaled_models.items() if not scaler.is_stepping for model in its]
        scaled = {parameter for model in models for parameter in model.parameters()}
        if scaled and not scaled.isdisjoint(of_optimizers([optimizer])):
            raise MisconfigurationException(
                "In `16-mixed` the gradients are scaled, and this optimizer would not unscale them. Step the one that"
                ' `fabric.setup` or `fabric.setup_optimizers` returns, or use `precision="bf16-mixed"`.'
            )

    register_optimizer_step_pre_hook(check)


def _gradients(optimizer: Optimizer) -> list[Tensor]:
    return [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
