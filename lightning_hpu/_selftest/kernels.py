"""What the emulator and the plugin assume about the card's FP8 operators, RMSNorm, experts and attention."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_hpu._core import bridge, compile_backend
from lightning_hpu._core.kernels.attention_recipes import run_kernel
from lightning_hpu._core.layers import fp8
from lightning_hpu._core.layers.fp8 import E4M3, E5M2
from lightning_hpu._selftest.assumptions import assumption, card
from lightning_hpu._selftest.cases import EAGER, expect, refused


def _short(values: Tensor, dtype: torch.dtype = E4M3, scale: Tensor | None = None, stochastic: bool = False) -> Tensor:
    return torch.ops.hpu.cast_to_fp8_v2(values, scale, stochastic, False, dtype)[0]


def _wide(short: Tensor) -> list[float]:
    return torch.ops.hpu.cast_from_fp8(short, None, torch.float32).flatten().tolist()


@assumption()
def fp8_casts() -> None:
    """A cast rounds to the nearest even number and saturates. E4M3 ends at 240 on Gaudi 2, and at 448 on Gaudi 3."""
    values = card([17.0, 19.0, 1e9, -math.inf])
    expect(_wide(_short(values)), [16, 20, fp8.largest_e4m3(), -fp8.largest_e4m3()])
    expect(_wide(_short(values, E5M2)), [16, 20, 57344, -57344])
    with refused("float16"):
        _wide(_short(values.half()))


@assumption()
def fp8_scales() -> None:
    """Scales multiply, and a column of them scales rows. amax is taken before scaling, and may be infinite."""
    *copies, amax = torch.ops.hpu.cast_to_fp8_hybrid(card([1.0, -3.0]), card(2.0), card(4.0), False, True)
    expect(([_wide(copy) for copy in copies], amax.tolist()), ([[2, -6], [4, -12]], 3))
    expect(_wide(_short(card([[1.0] * 2] * 2), scale=card([[2.0], [4.0]]))), [2, 2, 4, 4])
    expect(fp8.amax(card([1.0, -math.inf])).item(), math.inf)


@assumption()
def fp8_stochastic_rounding() -> None:
    """Stochastic rounding gives one of the two neighbours, and the value itself on average."""
    rounded = _wide(_short(card([16.5] * 4096), stochastic=True))
    expect((set(rounded), abs(sum(rounded) / 4096 - 16.5) < 0.1), ({16, 18}, True))


@assumption()
def fp8_products() -> None:
    """A product takes two operands of one FP8 type, any sizes, a scale for each column, and a bias that may be NaN."""
    for dtype in (E4M3, E5M2):
        a, b = _short(card([[1.0, 2.0, 3.0]]), dtype), _short(card([[1.0] * 3] * 2), dtype)
        scales, bias = (card(0.5), card([1.0, 4.0])), card([1.0, math.nan])
        product = torch.ops.hpu.fp8_gemm_v2(a, False, b, True, None, torch.float32, *scales, bias)
        expect(str(product.tolist()), "[[4.0, nan]]")


@assumption()
def fused_rms_norm() -> None:
    """`FusedRMSNorm` computes what `rms_norm` does. If its two inputs differ in type, the result is float32."""
    x, gamma = torch.randn(2, 3, 16), torch.randn(16)
    result = bridge.fused_rms_norm().apply(x.to("hpu"), gamma.to("hpu"), 0.1)
    torch.testing.assert_close(result.cpu(), F.rms_norm(x, [16], gamma, 0.1), atol=1e-3, rtol=1e-3)
    expect(bridge.fused_rms_norm().apply(x.bfloat16().to("hpu"), gamma.to("hpu"), 0.1).dtype, torch.float32)


@assumption()
def fused_experts() -> str:
    """In a graph, `mixture_of_experts` takes views of stacked weights, and gives the router's weights a gradient."""

    def fused(table: Tensor, x: Tensor, shares: Tensor, gate_up: Tensor, down: Tensor) -> Any:
        kernel = torch.ops.hpu.mixture_of_experts.fused_weights
        return kernel(x, table, shares, gate_up.unbind(), down.unbind(), True, "silu", 0, len(down) - 1)

    def plain(table: Tensor, x: Tensor, shares: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        gate, up = torch.einsum("th,tkih->tki", x, gate_up[table]).chunk(2, -1)
        return torch.einsum("tk,tki,tkhi->th", shares, F.silu(gate) * up, down[table])

    def results(function: Any, device: str) -> Any:
        inputs = [x.detach().to(device).requires_grad_(has_backward) for x in given]
        output = function(table.to(device), *inputs)
        return output, torch.autograd.grad(output.sin().sum(), inputs) if has_backward else ()

    torch.manual_seed(0)
    has_backward = hasattr(torch.ops.hpu, "mixture_of_experts_recomp_bwd")
    shares, table = torch.randn(24, 8).softmax(1).topk(2)
    given = torch.randn(24, 64), shares, torch.randn(8, 64, 64) / 8, torch.randn(8, 64, 32) / 8
    backend = compile_backend.compile_around_faults
    in_graph = fused if bridge.is_lazy() else torch.compile(fused, backend=backend, dynamic=False, fullgraph=True)
    torch.testing.assert_close(
        results(in_graph, "hpu"), results(plain, "cpu"), atol=5e-3, rtol=5e-3, check_device=False
    )
    return "" if has_backward else "This release has no backward pass for it."


@assumption()
def fused_attention_kept_scores() -> None:
    """Without recomputation, `FusedSDPA` gives the same gradients, also for grouped heads, and holds all its scores."""

    def results(attend: Any, device: str) -> Any:
        inputs = [x.detach().to(device).requires_grad_() for x in given]
        before, output = bridge.hpu().memory_allocated(), attend(*inputs, mask.to(device))
        bridge.mark_step()
        bridge.hpu().synchronize()
        held.append(bridge.hpu().memory_allocated() - before)
        return output, torch.autograd.grad(output.sin().sum(), inputs)

    torch.manual_seed(0)
    given, mask = [torch.randn(2, heads, 512, 16) for heads in (4, 2, 2)], torch.randn(2, 1, 1, 512)
    held: list[int] = []
    actual = results(partial(run_kernel, dropout=0.0, is_causal=False, scale=None, recompute=False), "hpu")
    expected = results(partial(F.scaled_dot_product_attention, enable_gqa=True), "cpu")
    torch.testing.assert_close(actual, expected, atol=5e-3, rtol=5e-3, check_device=False)
    expect(held[0] >= 2 * 4 * 512 * 512 * 4, True)


@assumption(EAGER)
def fused_attention_recipes() -> None:
    """`FusedSDPA` tells views of one tensor apart if their scales differ, even beyond float32's digits."""
    base = torch.randn(4, 32, 3, 2, 16)  # [batch, tokens, query or key or value, heads, width]
    on_card = base.to("hpu")
    for batch in (slice(4), slice(2), slice(2, 4)):
        query, key, value = on_card[batch].permute(2, 0, 3, 1, 4)
        expected = F.scaled_dot_product_attention(*base[batch].permute(2, 0, 3, 1, 4))
        actual = run_kernel(query, key, value, None, 0.0, False, None)
        torch.testing.assert_close(actual.cpu(), expected, atol=5e-3, rtol=5e-3)
