"""`histc`, with which Transformers' mixtures of experts count their tokens.

The card has no kernel for it, and the CPU that it falls back to has none for integers. Floats as bounds crash.
"""

import math

import torch
from torch import Tensor
from torch.library import Library

from lightning_hpu._core import torch_internals
from lightning_hpu._core.kernels.dispatch import replace_kernel
from lightning_hpu._core.torch_internals import Operator

_EXACT_COUNT = 2**24  # in float32, since the card's `scatter_add` takes no integers


def register(library: Library) -> None:
    replace_kernel(library, "histc", _histc, when=_can_know_bounds, out="out")


def _can_know_bounds(x: Tensor, bins: int = 100, low: float = 0, high: float = 0, **_: object) -> bool:
    """Equal bounds stand for the range of the data. A trace keeps such a call, which comes here as the graph runs."""
    return low != high or not torch_internals.is_traced(x)


def _histc(op: Operator, x: Tensor, bins: int = 100, low: float = 0, high: float = 0) -> Tensor:
    if bins <= 0:
        raise RuntimeError(f"torch.histc: bins must be > 0, but got {bins}")
    values = x.reshape(-1)
    values = values.float() if x.is_floating_point() else values.long()
    low, high = _bounds(values, low, high)
    if not len(values):
        return x.new_zeros(bins)
    inside = (values >= low) & (values <= high)
    places = _places(torch.where(inside, values, low), bins, low, high).clamp(max=bins - 1)
    parts = zip(places.split(_EXACT_COUNT), inside.float().split(_EXACT_COUNT), strict=True)
    first, *others = (ones.new_zeros(bins).scatter_add(0, part, ones).to(values.dtype) for part, ones in parts)
    return sum(others, first).to(x.dtype)


def _bounds(values: Tensor, low: float, high: float) -> tuple[float, float]:
    """Without bounds the host waits for the range of the data, as it does on CUDA."""
    if not values.is_floating_point():
        low, high = int(low), int(high)
    if low == high and len(values):
        has_nan = values.isnan().any().to(values.dtype)
        low, high, is_spoilt = torch.stack([values.min(), values.max(), has_nan]).tolist()
        low = math.nan if is_spoilt else low
    if low == high:
        low, high = low - 1, high + 1
    if not (math.isfinite(low) and math.isfinite(high)):
        raise RuntimeError(f"torch.histc: range of [{low}, {high}] is not finite")
    if low > high:
        raise RuntimeError("torch.histc: max must be larger than min")
    return low, high


def _places(values: Tensor, bins: int, low: float, high: float) -> Tensor:
    """The bin of each value. The upper bound gets one past the last."""
    span = high - low
    if values.is_floating_point():
        return ((values - low) * bins / span).long()
    if span * bins < 2**31:  # the card multiplies in 32 bits
        return (values - low) * bins // span
    starts = torch.tensor([low - (-index * span // bins) for index in range(1, bins + 1)])
    return torch.bucketize(values, starts.to(values.device), right=True)
