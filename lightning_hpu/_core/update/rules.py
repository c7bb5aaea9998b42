"""The arithmetic of PyTorch's Adam, AdamW and SGD, in operators that `hpu_backend` keeps within a graph.

Every hyperparameter arrives as a tensor, so no schedule compiles anything.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Group = dict[str, Any]
State = dict[str, Any]


@dataclass(frozen=True)
class Adam:
    """The options of a parameter group that change the formula."""

    has_decay: bool
    is_decoupled: bool
    amsgrad: bool
    maximize: bool

    @classmethod
    def of(cls, group: Group) -> "Adam":
        return cls(bool(group["weight_decay"]), group["decoupled_weight_decay"], group["amsgrad"], group["maximize"])

    @property
    def moments(self) -> tuple[str, ...]:
        return ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 2 + self.amsgrad]

    def steps_taken(self, state: State) -> float:
        return float(state["step"].item()) if state else 0

    def new_state(self, parameter: Tensor) -> State:
        step = torch.zeros((), dtype=torch.promote_types(torch.get_default_dtype(), torch.float32), device="cpu")
        return {"step": step} | {name: torch.zeros_like(parameter) for name in self.moments}

    def numbers(self, group: Group, steps_taken: float) -> list[float]:
        rate, decay, epsilon = float(group["lr"]), float(group["weight_decay"]), float(group["eps"])
        beta1, beta2 = map(float, group["betas"])
        step = steps_taken + 1
        descent, correction = -rate / (1 - beta1**step), (1 - beta2**step) ** 0.5
        decay = 1 - rate * decay if self.is_decoupled else decay
        return [decay, 1 - beta1, beta2, 1 - beta2, correction, epsilon, descent]

    def apply(self, numbers: Sequence[Tensor], weight: Tensor, gradient: Tensor, moments: Sequence[Tensor]) -> None:
        decay, mean_share, beta2, square_share, correction, epsilon, descent = numbers
        dtype, value = weight.dtype, weight.float()
        gradient = -gradient.float() if self.maximize else gradient.float()
        if self.has_decay and self.is_decoupled:
            value = _rounded(value * decay, dtype)
        elif self.has_decay:
            gradient = _rounded(gradient + value * decay, dtype)
        mean = _store(moments[0], torch.lerp(moments[0].float(), gradient, mean_share))
        square = _store(moments[1], _rounded(moments[1].float() * beta2, dtype) + gradient * square_share * gradient)
        if self.amsgrad:
            square = _store(moments[2], torch.maximum(moments[2].float(), square))
        root = _rounded(_rounded(square.sqrt(), dtype) / correction, dtype)
        weight.copy_(value + mean * descent / _rounded(root + epsilon, dtype))


@dataclass(frozen=True)
class SGD:
    """The options of a parameter group that change the formula."""

    has_decay: bool
    has_momentum: bool
    nesterov: bool
    maximize: bool

    @classmethod
    def of(cls, group: Group) -> "SGD":
        return cls(bool(group["weight_decay"]), bool(group["momentum"]), group["nesterov"], group["maximize"])

    @property
    def moments(self) -> tuple[str, ...]:
        return ("momentum_buffer",) * self.has_momentum

    def steps_taken(self, state: State) -> float:
        """SGD keeps no count, and only its first step differs from the others."""
        return state.get("momentum_buffer") is not None

    def new_state(self, parameter: Tensor) -> State:
        return {name: torch.zeros_like(parameter) for name in self.moments}

    def numbers(self, group: Group, steps_taken: float) -> list[float]:
        share = 1 - group["dampening"] if steps_taken else 1
        return [float(group["weight_decay"]), float(group["momentum"]), float(share), -float(group["lr"])]

    def apply(self, numbers: Sequence[Tensor], weight: Tensor, gradient: Tensor, moments: Sequence[Tensor]) -> None:
        decay, momentum, share, descent = numbers
        dtype, value = weight.dtype, weight.float()
        gradient = -gradient.float() if self.maximize else gradient.float()
        if self.has_decay:
            gradient = _rounded(gradient + value * decay, dtype)
        if self.has_momentum:
            velocity = _store(moments[0], _rounded(moments[0].float() * momentum, dtype) + gradient * share)
            gradient = _rounded(gradient + velocity * momentum, dtype) if self.nesterov else velocity
        weight.copy_(value + gradient * descent)


Rule = Adam | SGD
RULES: dict[type, type[Adam] | type[SGD]] = {torch.optim.Adam: Adam, torch.optim.AdamW: Adam, torch.optim.SGD: SGD}


def _rounded(value: Tensor, dtype: torch.dtype) -> Tensor:
    """Round where PyTorch does: it computes each operator in float32, and stores the result in the weights' type."""
    return value.to(dtype).float()


def _store(moment: Tensor, value: Tensor) -> Tensor:
    value = value.to(moment.dtype)
    moment.copy_(value)
    return value.float()
