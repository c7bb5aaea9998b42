"""`instance_norm`, which a card cannot compile for inference, and whose running statistics the bridge may ignore."""

from typing import Any

import torch
from torch import Tensor
from torch.library import Library

from lightning_hpu._core.kernels.dispatch import replace
from lightning_hpu._core.torch_internals import Operator


def register(library: Library) -> None:
    replace(library, "instance_norm", _instance_norm, when=_is_faulty)


def _is_faulty(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *_: object) -> bool:
    return not torch.is_grad_enabled() or mean is not None or variance is not None


def _instance_norm(
    op: Operator,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    _: bool,
) -> Tensor:
    for given in (weight, bias, running_mean, running_variance):
        if given is not None and given.numel() != x.shape[1]:
            raise RuntimeError(f"instance_norm got {given.numel()} weights or statistics for {x.shape[1]} channels")
    rows = x.reshape(*x.shape[:2], x.shape[2:].numel()).float()
    if use_input_stats:
        variance, mean = rows.var(2, correction=0, keepdim=True), rows.mean(2, keepdim=True)
        length = rows.shape[2]
        _follow(running_mean, mean, momentum, 1)
        _follow(running_variance, variance, momentum, length / max(length - 1, 1))
    elif running_mean is None or running_variance is None:
        raise RuntimeError("Expected running_mean and running_var to be defined when use_input_stats is false")
    else:
        variance, mean = running_variance.float()[:, None], running_mean[:, None]
    scale = (variance + eps).rsqrt()
    result = (rows - mean) * (scale if weight is None else scale * weight[:, None])
    return (result if bias is None else result + bias[:, None]).to(x.dtype).view(x.shape)


def _follow(running: Tensor | None, current: Tensor, momentum: float, factor: float) -> None:
    if running is not None:
        running.detach().lerp_((current.detach().mean((0, 2)) * factor).to(running.dtype), momentum)
