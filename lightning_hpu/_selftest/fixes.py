"""The plugin's operator fixes give what the CPU gives."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_hpu._core import bridge
from lightning_hpu._core.kernels import attention
from lightning_hpu._selftest.cases import Case, expect

CASES: list[Case] = []


def fix(test: Callable[[], Any]) -> Callable[[], Any]:
    CASES.append(Case(f"fix/{test.__name__}", test.__doc__ or "", test))
    return test


def _same_as_cpu(work: Callable[..., Any], *inputs: Tensor, tolerance: float = 0) -> None:
    actual, expected = work(*(x.to("hpu") for x in inputs)), work(*inputs)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True, check_device=False)


def _with_gradient(layer: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Any]:
    def work(x: Tensor) -> Any:
        output = layer(x := x.detach().requires_grad_())
        return output, torch.autograd.grad(output.sum(), x)

    return work


@fix
def gather() -> None:
    """int64 data can be gathered."""
    _same_as_cpu(lambda data, index: data.gather(1, index), torch.arange(12).view(3, 4), torch.tensor([[3, 0], [1, 1]]))


@fix
def extrema() -> None:
    """Infinities are sorted, and maxima keep NaN."""
    _same_as_cpu(lambda x: [*x.sort(), *x.topk(2)], torch.tensor([1, -math.inf, math.inf, 0]))
    _same_as_cpu(lambda x: [x.amax(1), *x.max(1), x.minimum(x.T)], torch.tensor([[1, math.nan], [2, 3]]))
    _same_as_cpu(
        lambda x: [x.median(), *x.aminmax(), x.argmax(), x.flip(0).clamp(min=x)], torch.tensor([1, 2, math.nan])
    )
    _same_as_cpu(lambda x: [x.clamp(min=0), x.clamp_max(0)], torch.tensor([-math.inf, 1, math.inf]))


@fix
def histc() -> None:
    """Integers are counted on the card, as a mixture of experts needs."""
    counted = torch.tensor([0, 3, 3, 4, 1], dtype=torch.int32).to("hpu").histc(4, 0, 3)
    expect((counted.tolist(), bridge.cpu_fallbacks()), ([1, 1, 0, 2], {}))


@fix
def exact_gelu() -> None:
    """GELU and its gradient are exact. The tanh form would be off by up to 0.0009."""
    _same_as_cpu(_with_gradient(F.gelu), torch.linspace(-4, 4, 81), tolerance=5e-5)


@fix
def signal_layers() -> None:
    """`roll`, `instance_norm`, and upsampling and pooling in one dimension give the CPU's values and gradients."""
    torch.manual_seed(0)
    layers: list[Callable[[Tensor], Tensor]] = [
        lambda x: x[..., 1].roll(0, 1),
        lambda x: F.interpolate(x, 1000, mode="linear"),
        lambda x: F.interpolate(F.batch_norm(x, None, None, training=True), scale_factor=2),
        lambda x: F.max_pool1d(x[..., :1], 2, ceil_mode=True),
        lambda x: F.instance_norm(x, x.new_zeros(4), x.new_ones(4), use_input_stats=False),
    ]
    for layer in layers:
        _same_as_cpu(_with_gradient(layer), torch.randn(2, 4, 992), tolerance=1e-3)
    with torch.no_grad():
        _same_as_cpu(F.instance_norm, torch.randn(2, 4, 8), tolerance=1e-4)


@fix
def masked_assignment() -> None:
    """Assignments by index and by a boolean mask can follow each other."""

    def assign(x: Tensor, rows: Tensor, mask: Tensor) -> Tensor:
        x = x.clone()
        for value in (x.new_full((), 2), x.new_ones(2, 3).cumsum(1)):
            x[:, rows, rows + 1] = x[:, rows, rows]
            x[:, mask] = value
        return x

    _same_as_cpu(assign, torch.zeros(2, 3, 3), torch.tensor([0, 1]), torch.eye(3, dtype=torch.bool))


@fix
def fused_attention() -> None:
    """Attention takes the fused kernel, with grouped heads and a mask, and gets the CPU's gradients."""

    def gradients(query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Any:
        inputs = [x.detach().requires_grad_() for x in (query, key, value)]
        output = F.scaled_dot_product_attention(inputs[0], inputs[1], inputs[2], mask, enable_gqa=True)
        return output, torch.autograd.grad(output.square().sum(), inputs)

    torch.manual_seed(0)
    mask = (torch.arange(160) >= torch.tensor([[0], [140]])) & torch.ones(160, 160, dtype=torch.bool).tril()[:, None]
    inputs = (torch.randn(2, heads, 160, 32) for heads in (4, 2, 2))
    _same_as_cpu(gradients, *inputs, mask.transpose(0, 1)[:, None], tolerance=5e-3)
    expect(dict(attention.calls), {attention.FUSED: 1})


@fix
def safe_autocast() -> None:
    """Autocast lowers a matrix product, and leaves `mul`, `mean`, `softmax` and `layer_norm` in float32."""
    x = torch.ones(2, 2).to("hpu")
    with torch.autocast("hpu", torch.bfloat16):
        results = [x @ x, x * x, x.mean(), x.softmax(0), F.layer_norm(x, [2])]
    expect([result.dtype for result in results], [torch.bfloat16] + [torch.float32] * 4)
