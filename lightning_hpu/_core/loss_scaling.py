"""Loss scaling for float16 from ordinary operators. `torch.amp.GradScaler` uses two that the card lacks."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer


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
        self._finite: dict[Optimizer, bool] = {}

    def get_scale(self) -> float:
        return float(self._state["scale"])

    def scale(self, loss: Tensor) -> Tensor:
        return loss.float() * self.get_scale()

    @torch.no_grad()
    def unscale_(self, optimizer: Optimizer) -> None:
        """A second call before the step does nothing."""
        if optimizer in self._finite:
            return
        grads = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        checks = [grad.div_(self.get_scale()).isfinite().all() for grad in grads]
        # The one wait per step that float16 costs: the host must know whether to skip the step.
        self._finite[optimizer] = not checks or bool(torch.stack(checks).all())

    def step(self, optimizer: Optimizer, **kwargs: Any) -> Any:
        self.unscale_(optimizer)
        return optimizer.step(**kwargs) if self._finite[optimizer] else None

    def update(self) -> None:
        state = self._state
        state["_growth_tracker"] += 1
        if not all(self._finite.values()):
            state.update(scale=state["scale"] * state["backoff_factor"], _growth_tracker=0)
        elif state["_growth_tracker"] >= state["growth_interval"]:
            state.update(scale=state["scale"] * state["growth_factor"], _growth_tracker=0)
        self._finite.clear()

    def state_dict(self) -> dict[str, Any]:
        return dict(self._state)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._state.update(state_dict)
