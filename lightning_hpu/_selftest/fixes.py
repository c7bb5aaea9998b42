"""The plugin's operator fixes give what the CPU gives."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_hpu._core.kernels import attention
from lightning_hpu._selftest.cases import Case, expect

CASES: list[Case] = []


def fix(test: Callable[[], Any]) -> Callable[[], Any]:
    CASES.append(Case(f"fix/{test.__name__}", test.__doc__ or "", test))
    return test


def _same_as_cpu(work: Callable[..., Any], *inputs: Tensor, tolerance: float = 0) -> None:
    actual, expected = work(*(x.to("hpu") for x in inputs)), work(*inputs)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True, check_device=False)


@fix
def gather() -> None:
    """int64 data can be gathered."""
    _same_as_cpu(lambda data, index: data.gather(1, index), torch.arange(12).view(3, 4), torch.tensor([[3, 0], [1, 1]]))


@fix
def extrema() -> None:
    """Infinities are sorted, and maxima keep NaN."""
    _same_as_cpu(lambda x: [*x.sort(), *x.topk(2)], torch.tensor([1, -math.inf, math.inf, 0]))
    _same_as_cpu(lambda x: [x.amax(1), *x.max(1), x.minimum(x.T)], torch.tensor([[1, math.nan], [2, 3]]))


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
