"""Linear layers for inference, whose weights are held in FP8."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_hpu._core import bridge, parameters
from lightning_hpu._core.cards import CARD
from lightning_hpu._core.layers import fp8, linear

_HEADROOM = 2  # over the largest input of the calibration; beyond that, inputs saturate


class FP8Linear(nn.Module):
    """One scale for each output of the weight, and one for the input, which is measured until `freeze`."""

    weight: Tensor
    weight_step: Tensor
    input_step: Tensor
    input_scale: Tensor
    bias: Tensor | None

    def __init__(self, layer: Any, dtype: torch.dtype, largest: float) -> None:
        super().__init__()
        wide = linear.matrix(layer).detach().float().contiguous().to(CARD)
        weight, step = fp8.cast(wide, wide.abs().amax(1, keepdim=True), fp8.E4M3, largest)
        self.register_buffer("weight", weight)
        self.register_buffer("weight_step", step.flatten())
        self.register_buffer("bias", None if layer.bias is None else layer.bias.detach().to(dtype).to(CARD))
        self.register_buffer("input_step", torch.zeros((), dtype=torch.float32, device=CARD))
        self.register_buffer("input_scale", torch.ones((), dtype=torch.float32, device=CARD))
        self._dtype, self._largest, self._is_measuring = dtype, largest, True

    def forward(self, input: Tensor) -> Tensor:
        if self._is_measuring:
            step = fp8.step_size(fp8.amax(input), self._largest / _HEADROOM)
            self.input_step.copy_(self.input_step.maximum(step))
            self.input_scale.copy_(self.input_step.reciprocal())
        short = torch.ops.hpu.cast_to_fp8_v2(input, self.input_scale, False, False, fp8.E4M3)[0]
        return torch.ops.hpu.fp8_gemm_v2(
            short, False, self.weight, True, None, self._dtype, self.input_step, self.weight_step, self.bias
        )

    def freeze(self) -> None:
        """A layer that the calibration never reached goes on measuring."""
        self._is_measuring = not self.input_step.item()


@torch.no_grad()
def quantize_to_fp8(model: nn.Module, calibrate: Callable[[], Any], dtype: torch.dtype = torch.bfloat16) -> None:
    """Move a model from the host to the card for inference, with the weights of its linear layers in FP8.

    The card holds one wide layer at a time. All other weights, and the activations, are of `dtype`: bfloat16 or
    float32. `calibrate` then runs the model on typical inputs, which fixes the range of each layer's input.
    """
    if dtype not in (torch.bfloat16, torch.float32):
        raise ValueError(f'FP8 weights go with bfloat16 or float32, but not with {dtype}. Use `precision="bf16-true"`.')
    largest = fp8.largest_e4m3()
    chosen = linear.choose(model)
    layers = []
    for name in list(chosen):
        layers.append(FP8Linear(chosen.pop(name), dtype, largest))
        model.set_submodule(name, layers[-1])
        bridge.mark_step()  # or lazy mode would keep all wide layers for one graph
    parameters.convert_parameters(model, lambda x: x.to(dtype, memory_format=torch.contiguous_format).to(CARD))
    parameters.move(model, CARD)
    calibrate()
    for layer in layers:
        layer.freeze()
