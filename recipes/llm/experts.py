"""Mixtures of experts in fixed shapes.

Transformers sends each expert its own tokens, so a card would wait and compile in every layer of every step. Here
each expert takes all tokens, and those that did not choose it get a weight of zero.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..common._internals import apply_gate


def use_fixed_shapes(model: nn.Module) -> None:
    for part in model.modules():
        is_stacked = isinstance(getattr(part, "gate_up_proj", None), Tensor)
        if is_stacked and hasattr(part, "is_transposed") and not getattr(part, "has_post_expert_norm", False):
            part.forward = partial(_all_experts, part)


def _all_experts(experts: Any, hidden_states: Tensor, router_indices: Tensor, routing_weights: Tensor) -> Tensor:
    def project(x: Tensor, name: str) -> Tensor:  # to [experts, tokens, width]
        weight = getattr(experts, name)
        x = x @ (weight if experts.is_transposed else weight.mT)
        return x + getattr(experts, f"{name}_bias")[:, None] if experts.has_bias else x

    inner = project(hidden_states, "gate_up_proj")
    outputs = project(apply_gate(experts, inner.flatten(0, 1)).unflatten(0, inner.shape[:2]), "down_proj")
    is_chosen = router_indices == torch.arange(len(outputs), device=outputs.device)[:, None, None]
    shares = (routing_weights * is_chosen).sum(2, keepdim=True)
    return (outputs * shares).sum(0).to(hidden_states.dtype)
