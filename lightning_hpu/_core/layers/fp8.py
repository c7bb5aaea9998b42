"""Linear layers that train in FP8: E4M3 forward and E5M2 backward.

Each scale comes from the tensor that it is for. So there is no state to save, to share among ranks, or to go stale.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from torch import Tensor, nn

from lightning_hpu._core import bridge, cards
from lightning_hpu._core.layers import linear
from lightning_hpu._core.patching import with_forward

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2

_LARGEST_E5M2 = torch.finfo(E5M2).max
_SMALLEST_AMAX, _LARGEST_AMAX = 2.0**-100, 2.0**126  # so that a scale and its inverse are both normal numbers


def unavailable_because() -> str | None:
    """This acquires a card."""
    if not cards.is_available():
        return "FP8 needs a Gaudi 2 or a later card, and there is no card"
    return "First-generation Gaudi has no FP8" if bridge.hpu().get_device_name() == "GAUDI" else None


def largest_e4m3() -> float:
    """`torch.finfo` is wrong for Gaudi 2."""
    if reason := unavailable_because():
        raise MisconfigurationException(f'{reason}. Use `precision="bf16-mixed"`.')
    return 240.0 if bridge.hpu().get_device_name().startswith("GAUDI2") else 448.0


@contextmanager
def converted(model: nn.Module, keep_wide: Sequence[str]) -> Iterator[None]:
    largest = largest_e4m3()
    with with_forward({layer: partial(_forward, layer, largest) for layer in linear.choose(model, keep_wide).values()}):
        yield


def amax(x: Tensor) -> Tensor:
    """The largest magnitude, in one pass."""
    return torch.ops.hpu.cast_to_fp8_v2(x, None, False, True, E4M3)[1]


def step_size(magnitude: Tensor, largest: float) -> Tensor:
    """What 1 stands for in FP8, if `largest` is to stand for `magnitude`."""
    return magnitude.nan_to_num(_LARGEST_AMAX).clamp(_SMALLEST_AMAX, _LARGEST_AMAX) / largest


def cast(x: Tensor, magnitude: Tensor, dtype: torch.dtype, largest: float) -> tuple[Tensor, Tensor]:
    step = step_size(magnitude, largest)
    return torch.ops.hpu.cast_to_fp8_v2(x, step.reciprocal(), False, False, dtype)[0], step


def _forward(layer: Any, largest: float, input: Tensor) -> Tensor:
    if input.device.type != "hpu":
        raise MisconfigurationException(f"This layer multiplies in FP8, which the device {input.device} cannot do.")
    if input.dtype == torch.float32 and not torch.is_autocast_enabled("hpu"):
        return type(layer).forward(layer, input)  # the model asks for float32 here, as routers do
    rows = input.reshape(-1, input.shape[-1])
    keeps_input = torch.is_grad_enabled() and layer.weight.requires_grad
    output = _Product.apply(rows, linear.matrix(layer), layer.bias, largest, keeps_input)
    return output.reshape(*input.shape[:-1], output.shape[-1])


def _nan_unless_finite(first: Tensor, second: Tensor, width: int) -> Tensor:
    """A bias of zeros, or of NaN. The casts saturate, which would turn an infinity into a plausible number."""
    return ((first - first) + (second - second)).repeat(width)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, largest: float, keeps_input: bool) -> Tensor:
        x_amax, weight_amax = amax(x), amax(weight)
        x_step, x_kept = step_size(x_amax, largest), None
        if keeps_input:
            scales = step_size(x_amax, _LARGEST_E5M2).reciprocal(), x_step.reciprocal()
            x_kept, x_short, _ = torch.ops.hpu.cast_to_fp8_hybrid(x, *scales)
        else:
            x_short = torch.ops.hpu.cast_to_fp8_v2(x, x_step.reciprocal(), False, False, E4M3)[0]
        weight_short, weight_step = cast(weight, weight_amax, E4M3, largest)
        shift = _nan_unless_finite(x_amax, weight_amax, len(weight))
        shift = (shift if bias is None else shift + bias).bfloat16()
        # The weight itself, and no copy: a sharded one is gathered again for the backward pass.
        ctx.save_for_backward(x_kept, x_amax, weight, weight_amax)
        ctx.x_dtype = x.dtype
        return torch.ops.hpu.fp8_gemm_v2(
            x_short, False, weight_short, True, None, torch.bfloat16, x_step, weight_step, shift
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            raise MisconfigurationException(
                "FP8 layers cannot differentiate twice (`create_graph=True`, as in a gradient penalty). Use"
                ' `precision="bf16-mixed"`, or name these layers in `keep_wide`.'
            )
        x_kept, x_amax, weight, weight_amax = ctx.saved_tensors
        grad_amax = amax(grad)
        grad_short, grad_step = cast(grad, grad_amax, E5M2, _LARGEST_E5M2)
        shift = _nan_unless_finite(grad_amax, x_amax, weight.shape[1])

        def times(other: Tensor, step: Tensor, *, transposed: bool, dtype: torch.dtype) -> Tensor:
            return torch.ops.hpu.fp8_gemm_v2(
                grad_short, transposed, other, False, None, dtype, grad_step, step, shift.to(dtype)
            )

        x_grad = weight_grad = bias_grad = None
        if ctx.needs_input_grad[0]:
            x_grad = times(*cast(weight, weight_amax, E5M2, _LARGEST_E5M2), transposed=False, dtype=ctx.x_dtype)
        if ctx.needs_input_grad[1]:
            weight_grad = times(x_kept, step_size(x_amax, _LARGEST_E5M2), transposed=True, dtype=weight.dtype)
        if ctx.needs_input_grad[2]:
            bias_grad = grad.sum(0, dtype=weight.dtype)
        return x_grad, weight_grad, bias_grad, None, None
