"""The card's fused attention, in two forms.

One keeps two numbers per query, and works the scores out again in the backward pass. The other keeps all weights.

These are CPU kernels, which the core lends to the card. So their temporaries take no memory on the card.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_hpu.emulator.runtime import core

_FORWARD = (
    "sdpa_recomp_fwd(Tensor q, Tensor k, Tensor v, Tensor? attention_mask, float p, float scale, bool is_causal,"
    " bool requires_backward, str softmax_mode, Tensor? valid_seq_len, str seq_padding_type)"
    " -> (Tensor, Tensor, Tensor, Tensor)"
)
_BACKWARD = (
    "sdpa_recomp_bwd(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor? attention_mask, Tensor m, Tensor linv,"
    " Tensor? seed, bool is_causal, float p, float scale, str softmax_mode, Tensor fwd_out) -> (Tensor, Tensor, Tensor)"
)
_KEEPING_FORWARD = (
    "sdpa_fwd(Tensor q, Tensor k, Tensor v, Tensor? attention_mask, float p, float scale, bool is_causal,"
    " str softmax_mode, Tensor? valid_seq_len, str seq_padding_type) -> (Tensor, Tensor, Tensor)"
)
_KEEPING_BACKWARD = (
    "sdpa_bwd(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor P, Tensor? dm, bool is_causal, float p, float scale,"
    " Tensor fwd_out) -> (Tensor, Tensor, Tensor)"
)
_KEYS_PER_SLICE = 128  # the card's own number is not published
_SCORES_AT_ONCE = 1 << 22  # bounds the host's memory
_HIDDEN = -1e30
_OFFSETS_WRAP_AT = 2**31  # bytes, within one plane of a mask

_operators = torch.library.Library("hpu", "FRAGMENT")


def register() -> None:
    for schema, kernel, shapes in (
        (_FORWARD, _forward, _forward_shapes),
        (_BACKWARD, _backward, _backward_shapes),
        (_KEEPING_FORWARD, _keeping_forward, _keeping_forward_shapes),
        (_KEEPING_BACKWARD, _keeping_backward, _backward_shapes),
    ):
        name = _operators.define(schema, tags=[torch.Tag.nondeterministic_seeded] if "_fwd(" in schema else [])
        _operators.impl(name, kernel, "CPU")
        _operators.impl(name, shapes, "Meta")


def _forward_shapes(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    rows = (*torch.broadcast_shapes(q.shape[:-2], k.shape[:-2]), q.shape[-2])
    largest, inverse_sum = (q.new_empty((*rows, 1), dtype=torch.float32) for _ in range(2))
    return q.new_empty((*rows, v.shape[-1])), largest, inverse_sum, q.new_zeros(1, dtype=torch.int32)


def _keeping_forward_shapes(q: Tensor, k: Tensor, v: Tensor, mask: Any, p: float, *_: Any) -> tuple[Tensor, ...]:
    output = _forward_shapes(q, k, v)[0]
    scores = (*output.shape[:-1], k.shape[-2])
    return output, q.new_empty(scores), q.new_zeros(scores if p else 1, dtype=torch.int8)


def _backward_shapes(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in (q, k, v))


def _forward(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, p: float, scale: float, is_causal: bool, *_: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    if not q.dtype == k.dtype == v.dtype or (mask is not None and mask.dtype not in (q.dtype, torch.bool)):
        raise RuntimeError("FusedSDPA takes query, key, value and mask of one dtype, or a mask of booleans.")
    if is_causal and mask is not None:
        raise RuntimeError("On a card, FusedSDPA has no defined result for a mask together with `is_causal`.")
    output, largest, inverse_sum, seed = _forward_shapes(q, k, v)
    if p:
        seed.random_(generator=core.generator())
    values = v.float()
    for rows, scores, kept in _blocks(q, k, mask, p, scale, is_causal, seed):
        largest[rows] = scores.amax(-1, keepdim=True)
        weights = scores.sub_(largest[rows]).exp_()
        inverse_sum[rows] = 1 / weights.sum(-1, keepdim=True)
        output[rows] = (weights.mul_(kept) if p else weights) @ values * inverse_sum[rows]
    if mask is not None and mask.is_floating_point():
        output.masked_fill_(_has_slice_of_infinities(mask), torch.nan)
    if mask is not None and mask.shape[-2:].numel() * mask.element_size() >= _OFFSETS_WRAP_AT:
        output.fill_(torch.nan)
    return output, largest, inverse_sum, seed


def _backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    largest: Tensor,
    inverse_sum: Tensor,
    seed: Tensor,
    is_causal: bool,
    p: float,
    scale: float,
    softmax_mode: str,
    output: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    blocks = _weights(q, k, mask, p, scale, is_causal, largest, inverse_sum, seed)
    return _gradients(grad, q, k, v, p, scale, blocks)


def _keeping_forward(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, p: float, scale: float, is_causal: bool, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the output, the weights before dropout in the type of the queries, and which of them dropout has left."""
    output, *statistics = _forward(q, k, v, mask, p, scale, is_causal)
    all_weights, is_kept = _keeping_forward_shapes(q, k, v, mask, p)[1:]
    for rows, weights, kept in _weights(q, k, mask, p, scale, is_causal, *statistics):
        all_weights[rows] = weights
        if p:
            is_kept[rows] = kept > 0
    return output, all_weights, is_kept


def _keeping_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    weights: Tensor,
    is_kept: Tensor,
    _: bool,
    p: float,
    scale: float,
    *__: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    return _gradients(grad, q, k, v, p, scale, [(..., weights.float(), is_kept / (1 - p))])


def _weights(
    q: Tensor, k: Tensor, mask: Tensor | None, p: float, scale: float, is_causal: bool, *statistics: Tensor
) -> Iterator[tuple[Any, Tensor, Any]]:
    """Yield what `_blocks` does, with the softmax of the scores in their place."""
    largest, inverse_sum, seed = statistics
    for rows, scores, kept in _blocks(q, k, mask, p, scale, is_causal, seed):
        yield rows, scores.sub_(largest[rows]).exp_().mul_(inverse_sum[rows]), kept


def _gradients(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, p: float, scale: float, blocks: Iterable[tuple[Any, Tensor, Any]]
) -> tuple[Tensor, Tensor, Tensor]:
    grad, queries, keys, values = (tensor.float() for tensor in (grad, q, k, v))
    q_grad = grad.new_empty((*grad.shape[:-1], q.shape[-1]))
    k_grad, v_grad = keys.new_zeros(k.shape), values.new_zeros(v.shape)
    for rows, weights, kept in blocks:
        dropped = weights * kept if p else weights
        v_grad += (dropped.mT @ grad[rows]).sum_to_size(v.shape)
        scores_grad = (grad[rows] @ values.mT).mul_(dropped)
        scores_grad.addcmul_(weights, scores_grad.sum(-1, keepdim=True), value=-1)
        q_grad[rows] = scores_grad @ keys
        k_grad += (scores_grad.mT @ queries[rows]).sum_to_size(k.shape)
    return (q_grad.sum_to_size(q.shape) * scale).to(q.dtype), (k_grad * scale).to(k.dtype), v_grad.to(v.dtype)


def _blocks(
    q: Tensor, k: Tensor, mask: Tensor | None, p: float, scale: float, is_causal: bool, seed: Tensor
) -> Iterator[tuple[Any, Tensor, Any]]:
    """For some queries at a time: their index, their scores, and the factor by which dropout scales each weight."""
    length, keys = q.shape[-2], k.float().mT
    if is_causal:
        mask = q.new_ones((length, k.shape[-2]), dtype=torch.bool).tril()
    generator = torch.Generator().manual_seed(int(seed))
    step = max(1, _SCORES_AT_ONCE // (q.shape[:-2].numel() * k.shape[-2]))
    for start in range(0, length, step):
        rows = ..., slice(start, start + step), slice(None)
        scores = (q[rows].float() * scale) @ keys
        if mask is not None:
            part = mask if mask.shape[-2] == 1 else mask[rows]
            scores = scores.masked_fill_(~part, _HIDDEN) if mask.dtype == torch.bool else scores.add_(part)
        kept = torch.empty_like(scores).bernoulli_(1 - p, generator=generator).div_(1 - p) if p else None
        yield rows, scores, kept


def _has_slice_of_infinities(mask: Tensor) -> Tensor:
    """The card takes the softmax of each slice of keys apart, and that of nothing but -inf is NaN."""
    hidden = F.pad(mask == -torch.inf, (0, -mask.shape[-1] % _KEYS_PER_SLICE), value=True)
    return hidden.unflatten(-1, (-1, _KEYS_PER_SLICE)).all(-1).any(-1, keepdim=True)
