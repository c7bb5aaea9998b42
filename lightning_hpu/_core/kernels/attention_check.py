"""Compares the fused kernel with the plain path on a few queries, forward and backward."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightning_hpu._core import torch_internals
from lightning_hpu._core.kernels.attention_inputs import Attention

_ROWS_COMPARED = 4
# The gradients of queries and keys are differences, which may be nothing but rounding. So their errors are measured
# against no less than this share of the terms that are subtracted.
_SHARE_OF_TERMS = 0.1


def largest_error(attention: Attention, with_backward: bool) -> float | None:
    """Return the largest error as a share of the result, or None if the plain path's result is not finite."""
    with (
        # `check` and the trial of an HPU graph would take this for a wait in every step.
        torch_internals.without_dispatch_modes(),
        # A checkpoint expects its second run to save what the first did.
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),
        torch.set_grad_enabled(with_backward),
    ):
        errors, sizes = _errors_and_sizes(attention, with_backward).detach().cpu()
    if not sizes.isfinite().all():
        return None
    return float((errors / sizes.clamp(min=torch.finfo().tiny)).max())


def _errors_and_sizes(attention: Attention, with_backward: bool) -> Tensor:
    inputs = query, key, value = [x.detach().requires_grad_(with_backward) for x in attention.kernel_inputs()]
    attention = replace(attention, query=query, key=key, value=value, dropout=0.0)
    step = -(-query.shape[2] // _ROWS_COMPARED)
    rows = slice((query.shape[2] - 1) % step, None, step)
    mask = attention.whole_mask(rows) if attention.is_causal or attention.mask is not None else None
    sample = replace(attention, query=query[:, :, rows], mask=mask, is_causal=False)
    outputs = [attention.fused()[:, :, rows], sample.plain()]
    if mask is not None and mask.is_floating_point():  # what padding attends to is a matter of rounding
        outputs = [output.masked_fill(attention.is_padding(mask), 0) for output in outputs]
    pairs = [outputs]
    floors: list[Any] = [0.0]
    if with_backward:
        weights = torch.arange(outputs[0].numel(), device=query.device).sin().view(outputs[0].shape).to(query.dtype)
        pairs += map(list, zip(*(torch.autograd.grad(output, inputs, weights) for output in outputs), strict=True))
        scale = query.shape[3] ** -0.5 if attention.scale is None else abs(attention.scale)
        terms = _SHARE_OF_TERMS * scale * query.shape[3] ** 0.5 * _norm(weights) * _typical(value)
        floors += [terms * _typical(key), terms * _typical(query), 0.0]
    errors = [_norm(actual.float() - expected.float()) for actual, expected in pairs]
    sizes = [_norm(expected).clamp(min=floor) for (_, expected), floor in zip(pairs, floors, strict=True)]
    return torch.stack(errors + sizes).view(2, -1)


def _norm(tensor: Tensor) -> Tensor:
    return tensor.detach().float().norm()


def _typical(tensor: Tensor) -> Tensor:
    return _norm(tensor) / tensor.numel() ** 0.5
