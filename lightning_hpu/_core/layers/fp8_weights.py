"""Linear layers for inference, whose weights are held in FP8."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_hpu._core import bridge, parameters
from lightning_hpu._core.cards import CARD
from lightning_hpu._core.layers import fp8, linear

_SHORTEST_ROW = 2.0**-60  # the squares of a shorter one may have underflowed


class FP8Linear(nn.Module):
    """Multiplies in FP8, with a scale for each output of the weight and one for each row of the input."""

    weight: Tensor
    weight_step: Tensor
    bias: Tensor | None

    def __init__(self, layer: Any, dtype: torch.dtype, largest: float) -> None:
        super().__init__()
        wide = linear.matrix(layer).detach().float().contiguous().to(CARD)
        weight, step = fp8.cast(wide, wide.abs().amax(1, keepdim=True), fp8.E4M3, largest)
        self.register_buffer("weight", weight)
        self.register_buffer("weight_step", step.flatten())
        self.register_buffer("bias", None if layer.bias is None else layer.bias.detach().to(dtype).to(CARD))
        self._dtype, self._largest = dtype, largest

    def forward(self, input: Tensor) -> Tensor:
        rows = input.reshape(-1, input.shape[-1])
        # A row's length bounds its elements, at no cost to a floating format's digits. Unlike the card's maximum it
        # keeps NaN, which the saturating cast would hide.
        length = torch.linalg.vector_norm(rows, dim=1, keepdim=True).to(self._dtype)
        step = length.clamp(min=_SHORTEST_ROW) / self._largest
        short = torch.ops.hpu.cast_to_fp8_v2(rows, step.float().reciprocal(), False, False, fp8.E4M3)[0]
        product = torch.ops.hpu.fp8_gemm_v2(short, False, self.weight, True, None, self._dtype, None, self.weight_step)
        output: Tensor = product * step if self.bias is None else torch.addcmul(self.bias, product, step)
        return output.view(*input.shape[:-1], output.shape[-1])


@torch.no_grad()
def quantize_to_fp8(
    model: nn.Module, calibrate: Callable[[], Any] | None = None, dtype: torch.dtype = torch.bfloat16
) -> None:
    """Move a model from the host to the card for inference, with the weights of its linear layers in FP8.

    The card holds one wide layer at a time. All other weights, and the activations, are of `dtype`: bfloat16 or
    float32. `calibrate` is ignored, since each input is scaled as it comes.
    """
    if dtype not in (torch.bfloat16, torch.float32):
        raise ValueError(f'FP8 weights go with bfloat16 or float32, but not with {dtype}. Use `precision="bf16-true"`.')
    largest = fp8.largest_e4m3()
    chosen = linear.choose(model)
    for name in list(chosen):
        model.set_submodule(name, FP8Linear(chosen.pop(name), dtype, largest))
        bridge.mark_step()  # or lazy mode would keep all wide layers for one graph
    parameters.convert_parameters(model, lambda x: x.to(dtype, memory_format=torch.contiguous_format).to(CARD))
    parameters.move(model, CARD)
