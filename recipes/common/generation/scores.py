"""Penalties and sampling. A history is `tokens[row, :length[row]]`; what lies beyond it has no effect."""

import math

import torch
from torch import Tensor

from .settings import Settings


def is_among(tokens: Tensor, ids: tuple[int, ...]) -> Tensor:
    found = torch.zeros_like(tokens, dtype=torch.bool)
    for token in ids:
        found = found | (tokens == token)
    return found


def constrain(scores: Tensor, tokens: Tensor, length: Tensor, start: Tensor, settings: Settings) -> Tensor:
    """Apply penalties and bans to `scores` [rows, vocabulary]. `length` and `start`, the prompt's, are [rows, 1]."""
    if settings.repetition_penalty != 1:
        scores = _penalise_repeats(scores, tokens, length, settings.repetition_penalty)
    if 0 < settings.no_repeat_ngram_size <= tokens.shape[1]:
        scores = _ban_repeated_ngrams(scores, tokens, length, settings.no_repeat_ngram_size)
    if settings.min_length or settings.min_new_tokens:
        too_short = (length < settings.min_length) | (length - start < settings.min_new_tokens)
        scores = scores.masked_fill(too_short & is_among(_columns(scores), settings.eos_token_id), -math.inf)
    if settings.suppress_tokens:
        scores = scores.masked_fill(is_among(_columns(scores), settings.suppress_tokens), -math.inf)
    return scores


def sample(scores: Tensor, draw: Tensor, settings: Settings) -> Tensor:
    """The token [rows, 1] at which each row's cumulative probability passes its `draw`, a number from [0, 1)."""
    scores, candidates = scores / settings.temperature, None
    if settings.top_k or settings.top_p < 1:
        scores, candidates = scores.topk(min(settings.top_k or scores.shape[1], scores.shape[1]))
    weights = scores.softmax(1)
    if settings.top_p < 1:
        is_tail = (weights.cumsum(1) - weights >= settings.top_p) & (_columns(weights) > 0)
        weights = weights.masked_fill(is_tail, 0)
    if settings.min_p:
        weights = weights.masked_fill(weights < settings.min_p * weights.amax(1, keepdim=True), 0)
    cumulative = weights.cumsum(1)
    # The first that passes. A parallel sum can rise by rounding alone, so a weight of 0 is ruled out explicitly.
    passes = (cumulative > draw * cumulative[:, -1:]) & (weights > 0)
    choice = torch.where(passes, 2.0 + weights.shape[1] - _columns(weights).float(), weights).argmax(1, keepdim=True)
    return choice if candidates is None else candidates.gather(1, choice)


def _columns(matrix: Tensor) -> Tensor:
    return torch.arange(matrix.shape[1], device=matrix.device)


def _penalise_repeats(scores: Tensor, tokens: Tensor, length: Tensor, penalty: float) -> Tensor:
    seen = torch.where(_columns(tokens) < length, tokens, tokens[:, :1])
    theirs = scores.gather(1, seen)
    return scores.scatter(1, seen, torch.where(theirs < 0, theirs * penalty, theirs / penalty))


def _ban_repeated_ngrams(scores: Tensor, tokens: Tensor, length: Tensor, size: int) -> Tensor:
    endings = tokens[:, size - 1 :]  # the last token of each n-gram
    would_repeat = _columns(endings) + size <= length
    for offset in range(size - 1):
        recent = tokens.gather(1, (length - size + 1 + offset).clamp(min=0))
        would_repeat = would_repeat & (tokens[:, offset : offset + endings.shape[1]] == recent)
    hits = torch.zeros_like(scores).scatter_add(1, endings, would_repeat.to(scores.dtype))
    return scores.masked_fill(hits > 0, -math.inf)
