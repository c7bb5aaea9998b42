"""The card's mixture of experts, with the backward pass of releases after 1.19.

Within a graph it is one kernel, which gives each expert its own tokens. Outside, the bridge loops over all experts.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.nn import functional as F

from lightning_hpu.emulator import shapes
from lightning_hpu.emulator.custom_operators import define
from lightning_hpu.emulator.runtime import core

_ARGUMENTS = (
    "Tensor hidden_states, Tensor expert_routing_table, Tensor router_weights, Tensor[] w12, Tensor[] w3,"
    " bool permuted_weights, str activation, int experts_min, int experts_max"
)
# The kernel's form of GELU is not published. The bridge's own is the tanh form.
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "relu": F.relu,
    "gelu": partial(F.gelu, approximate="tanh"),
}
_TYPES = torch.float32, torch.bfloat16, torch.float16

_operators = torch.library.Library("hpu", "FRAGMENT")


def register() -> None:
    define(f"mixture_of_experts_recomp_fwd.fused_weights({_ARGUMENTS}) -> Tensor", _forward, _forward_shape)
    backward = f"mixture_of_experts_recomp_bwd.fused_weights(Tensor grad_tokens_in, {_ARGUMENTS}) -> Tensor[]"
    define(backward, _backward, _backward_shapes)
    _operators.define(f"mixture_of_experts.fused_weights({_ARGUMENTS}) -> Tensor")
    _operators.impl("mixture_of_experts.fused_weights", _mixture, "CompositeImplicitAutograd")


@torch._disable_dynamo
def _mixture(x: Tensor, table: Tensor, shares: Tensor, w12: list[Tensor], w3: list[Tensor], *settings: Any) -> Tensor:
    _check(x, table, shares, w12, w3, *settings)
    if core.is_gathering() or is_fake(x) or shapes.is_active:  # an estimate is of a run in graphs
        output: Tensor = _Kernel.apply(settings, x, table, shares, *w12, *w3)
        return output
    output = torch.zeros_like(x)
    dense = x.new_zeros(len(x), len(w3)).scatter(1, table.long(), shares)
    for index, pair in enumerate(zip(w12, w3, strict=True)):
        output = output + _expert(x, *pair, *settings[:2]) * dense[:, index, None]
    return output


def _check(
    x: Tensor,
    table: Tensor,
    shares: Tensor,
    w12: list[Tensor],
    w3: list[Tensor],
    is_permuted: bool,
    activation: str,
    first: int,
    last: int,
) -> None:
    if x.device.type != "hpu":
        raise NotImplementedError(f"hpu::mixture_of_experts has no kernel for the device {x.device}.")
    if activation not in _ACTIVATIONS:
        raise RuntimeError(f'Activation "{activation}" not found among MoeActivationMode_t enum values.')
    if x.dtype not in _TYPES or any(other.dtype != x.dtype for other in (shares, *w12, *w3)):
        raise RuntimeError("hpu::mixture_of_experts takes tokens, router weights and experts of one floating type.")
    if x.dim() != 2 or table.is_floating_point() or table.shape != shares.shape or table.shape[:-1] != x.shape[:1]:
        raise RuntimeError("hpu::mixture_of_experts takes tokens [T, H], and a table and router weights [T, k].")
    if not len(w12) == len(w3) == last - first + 1:
        raise RuntimeError(f"hpu::mixture_of_experts needs weights for the experts {first} to {last}, both included.")
    order, inner = -1 if is_permuted else 1, w3[0].numel() // x.shape[1]
    for weights, shape in ((w12, (x.shape[1], 2 * inner)[::order]), (w3, (inner, x.shape[1])[::order])):
        if any(weight.shape != shape for weight in weights):
            raise RuntimeError(f"hpu::mixture_of_experts expected weights of shape {shape}, not {weights[0].shape}.")


class _Kernel(torch.autograd.Function):
    """It keeps only its inputs, and works all else out again in the backward pass."""

    @staticmethod
    def forward(ctx: Any, settings: tuple[Any, ...], *inputs: Tensor) -> Tensor:
        ctx.settings = settings
        ctx.save_for_backward(*inputs)
        output: Tensor = torch.ops.hpu.mixture_of_experts_recomp_fwd.fused_weights(*_grouped(inputs), *settings)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        kernel = torch.ops.hpu.mixture_of_experts_recomp_bwd.fused_weights
        x_grad, *others = kernel(grad, *_grouped(ctx.saved_tensors), *ctx.settings)
        return None, x_grad, None, *others


def _grouped(inputs: Sequence[Tensor]) -> tuple[Any, ...]:
    x, table, shares, *weights = inputs
    return x, table, shares, weights[: len(weights) // 2], weights[len(weights) // 2 :]


def _expert(x: Tensor, w12: Tensor, w3: Tensor, is_permuted: bool, activation: str) -> Tensor:
    gate, up = (x @ half for half in (w12.T if is_permuted else w12).chunk(2, 1))
    return (_ACTIVATIONS[activation](gate) * up) @ (w3.T if is_permuted else w3)


def _forward_shape(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def _backward_shapes(
    grad: Tensor, x: Tensor, table: Tensor, shares: Tensor, w12: list[Tensor], w3: list[Tensor], *_: Any
) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in (x, shares, *w12, *w3)]


def _forward(x: Tensor, table: Tensor, shares: Tensor, w12: list[Tensor], w3: list[Tensor], *settings: Any) -> Tensor:
    output = x.new_zeros(x.shape, dtype=torch.float32)
    for index, (first, second) in enumerate(zip(w12, w3, strict=True), settings[2]):
        rows, slots = torch.where(table == index)
        result = _expert(x[rows].float(), first.float(), second.float(), *settings[:2])
        output.index_add_(0, rows, result * shares[rows, slots, None])
    return output.to(x.dtype)


def _backward(
    grad: Tensor, x: Tensor, table: Tensor, shares: Tensor, w12: list[Tensor], w3: list[Tensor], *settings: Any
) -> list[Tensor]:
    """Autograd is off within a kernel, so the derivatives are written out."""
    is_permuted, activation, first_expert, _ = settings
    x_grad, shares_grad = (torch.zeros(tensor.shape, dtype=torch.float32) for tensor in (x, shares))
    w12_grads, w3_grads = [], []
    for index, pair in enumerate(zip(w12, w3, strict=True), first_expert):
        rows, slots = torch.where(table == index)
        first, second = ((weight.T if is_permuted else weight).float() for weight in pair)
        tokens, given, share = x[rows].float(), grad[rows].float(), shares[rows, slots, None].float()
        gate, up = (tokens @ first).chunk(2, 1)
        activated, inner_grad = _ACTIVATIONS[activation](gate), given @ second.T
        shares_grad[rows, slots] = (inner_grad * activated * up).sum(1)
        inner_grad *= share
        both_grad = torch.cat([_activation_backward(activation, inner_grad * up, gate), inner_grad * activated], 1)
        x_grad.index_add_(0, rows, both_grad @ first.T)
        w12_grads.append(tokens.T @ both_grad)
        w3_grads.append((activated * up * share).T @ given)
    weights_grads = [(one.T if is_permuted else one).contiguous() for one in (*w12_grads, *w3_grads)]
    return [one.to(x.dtype) for one in (x_grad, shares_grad, *weights_grads)]


def _activation_backward(activation: str, grad: Tensor, x: Tensor) -> Tensor:
    if activation == "relu":
        return grad * (x > 0)
    aten = torch.ops.aten
    result: Tensor = (
        aten.silu_backward(grad, x) if activation == "silu" else aten.gelu_backward(grad, x, approximate="tanh")
    )
    return result
