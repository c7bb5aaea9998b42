"""A mixture of experts in ordinary operators, whose shapes do not depend on the routing. It runs on any device."""

from typing import Any

import torch
from torch import Tensor

from lightning_hpu._core import library_internals

# A chosen expert's weights are read, written and read again, where all experts' are read once.
_PASSES_OVER_A_COPY = 3


def forward(layer: Any, tokens: Tensor, table: Tensor, shares: Tensor) -> Tensor:
    """Take tokens [tokens, width], and the table of each token's experts with their shares, both [tokens, chosen]."""
    count = len(layer.down_proj)
    if _PASSES_OVER_A_COPY * table.numel() <= count:  # as in decoding
        chosen = table.flatten().clamp(max=count - 1)  # another rank's experts lie past the end, with a share of zero
        rows = tokens[:, None].expand(-1, table.shape[1], -1).reshape(len(chosen), 1, tokens.shape[1])
        outputs = _experts(layer, rows, chosen).view(*table.shape, tokens.shape[1])
        return (outputs * shares[:, :, None]).sum(1)
    return weighted_sum(_experts(layer, tokens, None), table, shares)


def weighted_sum(outputs: Tensor, table: Tensor, shares: Tensor) -> Tensor:
    """Add up outputs [experts, tokens, width], in which an expert that a token did not choose has a share of zero."""
    is_chosen = table == torch.arange(len(outputs), device=outputs.device)[:, None, None]
    return (outputs * (shares * is_chosen).sum(2, keepdim=True)).sum(0)


def _experts(layer: Any, rows: Tensor, chosen: Tensor | None) -> Tensor:
    """Run the chosen experts, or all, each on its rows. The result is [experts, rows, width]."""

    def weights(name: str) -> Tensor:
        stack: Tensor = getattr(layer, name)
        return stack if chosen is None else stack.index_select(0, chosen)

    def project(x: Tensor, name: str) -> Tensor:
        x = x @ (weights(name) if layer.is_transposed else weights(name).mT)
        return x + weights(f"{name}_bias")[:, None] if layer.has_bias else x

    if getattr(layer, "has_gate", True):  # Transformers 5.0 has only gated experts, and none with a norm
        inner = project(rows, "gate_up_proj")
        inner = library_internals.apply_gate(layer, inner.flatten(0, 1)).unflatten(0, inner.shape[:2])
    else:
        inner = layer.act_fn(project(rows, "up_proj"))
    outputs = project(inner, "down_proj")
    if not getattr(layer, "has_post_expert_norm", False):
        return outputs
    experts = torch.arange(len(outputs), device=outputs.device) if chosen is None else chosen
    of_each_row = experts[:, None].expand(outputs.shape[:2]).flatten()
    return library_internals.normalise_experts(layer, outputs.flatten(0, 1), of_each_row).view(outputs.shape)
