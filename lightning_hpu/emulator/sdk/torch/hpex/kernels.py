from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from ..utils.internal import is_lazy

__all__ = ["FusedSDPA"]

_layouts_by_recipe: dict[Hashable, list[Any]] = {}


class FusedSDPA(torch.autograd.Function):
    """The mask gets no gradient. Options past `recompute_mode` are not emulated."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        softmax_mode: str = "None",
        recompute_mode: bool | None = None,
    ) -> Tensor:
        is_training = q.requires_grad or k.requires_grad or v.requires_grad
        softmax_mode, recomputes = softmax_mode.lower(), recompute_mode in (None, True)
        if q.device.type != "hpu":
            raise NotImplementedError(f"FusedSDPA has no kernel for the device {q.device}.")
        if recomputes and is_training and softmax_mode == "fast" and not is_causal:
            raise AssertionError("In training with recomputation, the fast softmax needs `is_causal`.")
        ctx.shapes = q.shape, k.shape, v.shape
        ctx.settings = is_causal, dropout_p, q.shape[-1] ** -0.5 if scale is None else scale, softmax_mode
        is_grouped = q.dim() == 4 and k.shape[1] not in (1, q.shape[1])
        if is_grouped:
            q, k, v, attn_mask = _by_group(q, k, v, attn_mask)
        _refuse_recipe_of_other_layout((ctx.settings, is_training, recomputes), q, k, v, attn_mask)
        given, ctx.recomputes = (q, k, v, attn_mask, dropout_p, ctx.settings[2], is_causal), recomputes
        if recomputes:
            output, *kept = torch.ops.hpu.sdpa_recomp_fwd(*given, is_training, softmax_mode, None, "left")
            kept.insert(0, attn_mask)
        else:
            output, *kept = torch.ops.hpu.sdpa_fwd(*given, softmax_mode, None, "left")
        ctx.output_shape = output.shape
        if is_grouped:
            output = output.flatten(1, 2)
        ctx.save_for_backward(q, k, v, *kept, output)
        return output

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        *saved, output = ctx.saved_tensors
        dout, output = dout.reshape(ctx.output_shape), output.reshape(ctx.output_shape)
        _refuse_recipe_of_other_layout((ctx.settings, ctx.recomputes), dout, *saved[:4])
        if ctx.recomputes:
            grads = torch.ops.hpu.sdpa_recomp_bwd(dout, *saved, *ctx.settings, output)
        else:
            grads = torch.ops.hpu.sdpa_bwd(dout, *saved, *ctx.settings[:3], output)
        return *(grad.reshape(shape) for grad, shape in zip(grads, ctx.shapes, strict=True)), *[None] * 6


def _by_group(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Adjacent query heads share a key head."""
    groups = k.shape[1]
    if mask is not None:
        if mask.dim() != 4:
            raise ValueError("With grouped heads, FusedSDPA takes a mask of four dimensions.")
        mask = mask.unflatten(1, (groups, -1)) if mask.shape[1] == q.shape[1] else mask.unsqueeze(1)
    return q.unflatten(1, (groups, -1)), k.unsqueeze(2), v.unsqueeze(2), mask


def _refuse_recipe_of_other_layout(settings: Hashable, *inputs: Tensor | None) -> None:
    """Raise where a card in eager mode would reuse what it compiled for other sizes, strides or offsets.

    The bridge finds a recipe by the scalar arguments and by the tensors, but it puts a strided view's base in its
    place. Contiguous inputs are reported to count by their number of elements alone.
    """
    tensors = [x for x in inputs if x is not None]
    if is_lazy() or is_fake(tensors[0]):
        return
    extents = [(x.numel(), x.storage_offset()) if x.is_contiguous() else x.untyped_storage().nbytes() for x in tensors]
    layouts = [x.shape if x.is_contiguous() else (x.shape, x.stride(), x.storage_offset()) for x in tensors]
    earlier = _layouts_by_recipe.setdefault((settings, *extents, *((x.dtype, x.dim()) for x in tensors)), layouts)
    if earlier != layouts:
        raise RuntimeError(
            "In eager mode a card would fail or give wrong values here: FusedSDPA has had inputs of as many elements,"
            f" or views of equally large tensors, laid out as {earlier}, and takes {layouts} for the same."
        )
