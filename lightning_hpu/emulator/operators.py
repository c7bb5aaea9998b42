"""Operators that the card has and the CPU lacks, that it runs otherwise, or that would draw the CPU's numbers."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

_Kernel = TypeVar("_Kernel", bound=Callable[..., Any])
_kernels = torch.library.Library("aten", "IMPL")


def _kernel(function: _Kernel) -> _Kernel:
    _kernels.impl(function.__name__, function, "HPU")
    return function


@_kernel
def native_dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = torch.empty_like(x).bernoulli_(1 - p)
    return x * kept * (0 if p == 1 else 1 / (1 - p)), kept.bool()


@_kernel
def _fused_sdp_choice(*args: Any, **options: Any) -> int:
    """Left to itself, a card computes attention step by step, in float32."""
    return int(SDPBackend.MATH.value)


@_kernel
def record_stream(x: Tensor, stream: torch.Stream) -> None:
    """Work is finished when a kernel returns, so no stream can outlive a tensor."""


@_kernel
def _efficientzerotensor(size: list[int], **options: Any) -> Tensor:
    return torch.zeros(size, **options)


# The five steps of SyncBatchNorm. Statistics are float32 and have one entry per channel.


def _other_dims(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


def _per_channel(statistic: Tensor, x: Tensor) -> Tensor:
    return statistic.view(-1, *[1] * (x.dim() - 2))


@_kernel
def batch_norm_stats(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(x.float(), _other_dims(x), correction=0)
    return mean, (variance + eps).rsqrt()


@_kernel
def batch_norm_gather_stats_with_counts(
    x: Tensor,
    means: Tensor,
    inverse_stds: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    total = counts.sum()
    shares = (counts / total).unsqueeze(1)
    mean = (means * shares).sum(0)
    variance = ((inverse_stds**-2 - eps + (means - mean) ** 2) * shares).sum(0)
    for running, current in ((running_mean, mean), (running_var, variance * total / (total - 1))):
        if running is not None:
            running.lerp_(current.to(running.dtype), momentum)
    return mean, (variance + eps).rsqrt()


@_kernel
def batch_norm_elemt(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, inverse_std: Tensor, eps: float
) -> Tensor:
    scale = inverse_std if weight is None else inverse_std * weight
    normalised = (x - _per_channel(mean, x)) * _per_channel(scale, x)
    return (normalised if bias is None else normalised + _per_channel(bias, x)).to(x.dtype)


@_kernel
def batch_norm_backward_reduce(
    grad: Tensor, x: Tensor, mean: Tensor, inverse_std: Tensor, weight: Tensor | None, *wanted: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    grad_sum = grad.float().sum(_other_dims(x))
    centred_sum = (grad * (x - _per_channel(mean, x))).sum(_other_dims(x))
    return grad_sum, centred_sum, centred_sum * inverse_std, grad_sum.clone()


@_kernel
def batch_norm_backward_elemt(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    inverse_std: Tensor,
    weight: Tensor | None,
    grad_sum: Tensor,
    centred_sum: Tensor,
    counts: Tensor,
) -> Tensor:
    total = counts.sum()
    slope = _per_channel(centred_sum * inverse_std**2 / total, x)
    centred = grad - _per_channel(grad_sum / total, x) - (x - _per_channel(mean, x)) * slope
    return (centred * _per_channel(inverse_std if weight is None else inverse_std * weight, x)).to(x.dtype)
