"""The operators behind the bridge's `FusedRMSNorm`."""

from typing import Any

import torch
from torch import Tensor

from lightning_hpu.emulator.custom_operators import define

_TYPES = torch.float32, torch.bfloat16, torch.float16


def register() -> None:
    define("rms_norm(Tensor data_in, Tensor gamma, float epsilon) -> (Tensor, Tensor)", _forward)
    define(
        "rms_norm_backward(Tensor grad_in, Tensor data_in, Tensor gamma, Tensor inverse_rms, bool use_stages,"
        " int bwd_mode) -> (Tensor, Tensor)",
        _backward,
    )


def _result_type(x: Tensor, gamma: Tensor) -> torch.dtype:
    return x.dtype if x.dtype == gamma.dtype else torch.float32


def _forward(x: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    if gamma.shape != x.shape[-1:]:
        raise RuntimeError(f"FusedRMSNorm needs a gamma of shape {list(x.shape[-1:])}, but got {list(gamma.shape)}.")
    if x.dtype not in _TYPES or gamma.dtype not in _TYPES:
        raise RuntimeError(f"FusedRMSNorm takes float32, bfloat16 and float16, but got {x.dtype} and {gamma.dtype}.")
    inverse = (x.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (x * inverse * gamma).to(_result_type(x, gamma)), inverse


def _backward(grad: Tensor, x: Tensor, gamma: Tensor, inverse: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    normalised, scaled = x * inverse, grad.float() * gamma
    x_grad = (scaled - normalised * (scaled * normalised).mean(-1, keepdim=True)) * inverse
    dtype = _result_type(x, gamma)
    return x_grad.to(dtype), (grad * normalised).sum_to_size(gamma.shape).to(dtype)
