import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_hpu.emulator import custom_operators

from ..core import mark_step

__all__ = ["FusedAdamW"]


class FusedAdamW(torch.optim.Optimizer):
    """Unlike stock AdamW, it counts steps per group and adds `eps` before the bias correction."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        bias_correction: bool = True,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"bias_correction": bias_correction})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        for group in self.param_groups:
            mark_step()
            if weights := [weight for weight in group["params"] if weight.grad is not None]:
                group["step"] = group.get("step", 0) + 1
                self._update(weights, group)
        mark_step()
        return loss

    @torch.no_grad()
    def _update(self, weights: list[Any], group: dict[str, Any]) -> None:
        beta1, beta2 = group["betas"]
        step_size = group["lr"]
        if group.get("bias_correction", True):
            step_size *= math.sqrt(1 - beta2 ** group["step"]) / (1 - beta1 ** group["step"])
        # Both factors travel as tensors of the weights' type: nothing recompiles, but bfloat16 rounds them.
        descent = _factor(-step_size, weights[0])
        decay = _factor(1 - group["lr"] * group["weight_decay"], weights[0])
        for weight in weights:
            if not (state := self.state[weight]):
                state.update(step=0, exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
        means, squares = ([self.state[weight][name] for weight in weights] for name in ("exp_avg", "exp_avg_sq"))
        gradients = [weight.grad for weight in weights]
        custom_operators.adamw(gradients, weights, means, squares, descent, beta1, beta2, group["eps"], decay)


def _factor(value: float, like: Tensor) -> Tensor:
    return torch.tensor(value, dtype=torch.float32).to(like.dtype).to(like.device, non_blocking=True)
