"""Calls the fused kernel so that the bridge never runs it from a recipe that was compiled for other inputs.

In eager mode the bridge keeps attention's recipes, and looks them up without the sizes, strides and offset of a view.
It does look at all 64 bits of the scale, of which the kernel uses float32's. So the spare bits name the layout.
"""

import math
import struct
from collections.abc import Hashable

from torch import Tensor

from lightning_hpu._core import bridge, torch_internals

_TAGS = 2**28  # so that a tag stays under half of float32's last place, and is rounded away

_layouts_by_tag: dict[int, Hashable] = {}


def layout(tensor: Tensor) -> Hashable:
    return tuple(tensor.shape), tensor.stride(), tensor.storage_offset()


def run_kernel(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    is_causal: bool,
    scale: float | None,
    recompute: bool = True,
) -> Tensor:
    if bridge.is_lazy() or torch_internals.is_traced(query):
        return bridge.fused_attention(query, key, value, mask, dropout, is_causal, scale, recompute)
    layouts = tuple(layout(x) for x in (query, key, value, mask) if x is not None)
    scale = tagged(query.shape[-1] ** -0.5 if scale is None else scale, layouts)
    output = bridge.fused_attention(query, key, value, mask, dropout, is_causal, scale, recompute)
    if output.requires_grad:
        output.register_hook(_in_known_layout)
    return output


def tagged(scale: float, layouts: Hashable) -> float:
    """Return a number that equals `scale` in float32, and that no other layouts get."""
    tag = hash(layouts) % _TAGS  # the same in every process, since ranks and runs may share recipes on disk
    while _layouts_by_tag.setdefault(tag, layouts) != layouts:
        tag = (tag + 1) % _TAGS
    rounded: float = struct.unpack("f", struct.pack("f", scale))[0]
    return rounded + math.copysign(tag * math.ulp(rounded), rounded)


def _in_known_layout(gradient: Tensor | None) -> Tensor | None:
    """Copy any strided gradient but the usual one, since the backward pass inherits the forward pass's tag."""
    if gradient is None or (gradient.transpose(1, 2).is_contiguous() and gradient.storage_offset() == 0):
        return gradient
    return gradient.contiguous()
