"""The bridge's own operators, `torch.ops.hpu`, as far as DeepSpeed calls them."""

import torch
from torch import Tensor

_ADAMW = (
    "optimizer_adamw(Tensor[] gradient_vec, Tensor(a!)[] weight_vec, Tensor(b!)[] exp_avg_vec,"
    " Tensor(c!)[] exp_avg_sq_vec, Tensor neg_step_t, float beta1, float beta2, float epsilon, {decay}) -> ()"
)

_operators = torch.library.Library("hpu", "FRAGMENT")


def register(lazy: bool) -> None:
    """The two modes declare the weight decay differently."""
    _operators.define(
        _ADAMW.format(decay="float weight_decay" if lazy else "Tensor weight_decay, bool has_weight_decay")
    )
    _operators.impl("optimizer_adamw", adamw, "HPU")


@torch.no_grad()
def adamw(
    gradients: list[Tensor],
    weights: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    descent: Tensor,
    beta1: float,
    beta2: float,
    epsilon: float,
    decay: Tensor | float,
    has_decay: bool = True,
) -> None:
    for gradient, weight, mean, square in zip(gradients, weights, means, squares, strict=True):
        mean.mul_(beta1).add_(gradient, alpha=1 - beta1)
        square.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        if has_decay:
            weight.mul_(decay)
        weight.addcmul_(mean / square.sqrt().add_(epsilon), descent)
