"""Sends `scaled_dot_product_attention` to the card's fused kernel, where that gives the right result."""

import os
import warnings
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import torch
from lightning.fabric.utilities.rank_zero import rank_zero_info
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.library import Library
from torch.nn.attention import SDPBackend

from lightning_hpu._core import bridge, torch_internals
from lightning_hpu._core.kernels import attention_check
from lightning_hpu._core.kernels.attention_inputs import Attention, forget_masks_after_backward
from lightning_hpu._core.kernels.dispatch import replace
from lightning_hpu._core.torch_internals import Operator

FUSED = "fused"
# Or Transformers copies each key and value for every head that shares it, whenever there is a mask.
GROUPED_HEADS = "TRANSFORMERS_SDPA_FORCE_GQA"

is_enabled = True
recomputes = True
calls: Counter[str] = Counter()  # under FUSED, or under the reason for the plain path

# The error as a share of the result. The vendor's own tests allow about as much, on numbers near 1.
_TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 5e-2}
_DISAGREES = "the fused kernel gave a wrong result"
_DYNAMIC = "it is compiled without `dynamic=False`"

_is_right: dict[Hashable, bool] = {}  # by kind of input
_measure: Callable[[Attention, bool], float | None] = attention_check.largest_error


def register(library: Library) -> None:
    os.environ.setdefault(GROUPED_HEADS, "1")
    replace(library, "scaled_dot_product_attention", _attend, when=lambda *_, **__: is_enabled)


def measure_with(measure: Callable[[Attention, bool], float | None]) -> None:
    """Choose what finds the fused kernel's error, in place of `attention_check.largest_error`."""
    global _measure
    _measure = measure


def _attend(
    op: Operator,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if _is_split_by_heads(query, key, value, mask):
        split: Any = query
        own: Any = [x.to_local() if isinstance(x, DTensor) else x for x in (query, key, value, mask)]
        output = _attend(op, *own, dropout=dropout, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa)  # type: ignore[misc]
        return DTensor.from_local(output, split.device_mesh, split.placements)
    keeps_scores = not recomputes and _has_backward(query, key, value)
    attention = Attention(query, key, value, mask, dropout, is_causal, scale, enable_gqa, keeps_scores)
    reason = _known_obstacle(attention) or _disagreement(attention)
    if reason == _DYNAMIC and get_proxy_mode() is None:
        return attention.plain()  # only the result's shape is wanted, and the backend may yet compile static shapes
    if reason is not None:
        if reason not in calls:
            rank_zero_info(f"Some attention runs step by step, without the fused kernel, because {reason}.")
        calls[reason] += 1
        return attention.plain()
    calls[FUSED] += 1
    output = attention.fused()
    if output.requires_grad and not torch_internals.is_traced(output):
        output.register_hook(_before_backward)
    return output


def _is_split_by_heads(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    """Say whether each rank has equally many whole heads, and a mask that is the same for all of them."""
    if not (isinstance(query, DTensor) and query.dim() == 4 and query.placements == (Shard(1),)):
        return False
    mesh = query.device_mesh
    if isinstance(mask, DTensor) and mask.placements != (Replicate(),):
        return False
    if mask is not None and (mask.requires_grad or (mask.dim() > 2 and mask.shape[-3] > 1)):
        return False
    return all(
        isinstance(x, DTensor) and (x.device_mesh, x.placements) == (mesh, (Shard(1),)) and not x.shape[1] % mesh.size()
        for x in (query, key, value)
    )


def _has_backward(*inputs: Tensor) -> bool:
    """Both runs of a reentrant checkpoint must take one path, though the first has no gradients."""
    if torch.is_grad_enabled() and any(x.requires_grad for x in inputs):
        return True
    return not torch_internals.is_traced(inputs[0]) and torch_internals.is_in_autograd_function()


def _known_obstacle(attention: Attention) -> str | None:
    query, mask = attention.query, attention.mask
    if torch_internals.attention_backends() == [SDPBackend.MATH]:
        return "`sdpa_kernel` asks for that"
    if any(map(torch_internals.is_transformed, (query, attention.key, attention.value))):
        return "its inputs are sharded or transformed"
    if query.dtype not in _TOLERANCES:
        return f"its inputs are {query.dtype}"
    # The kernel would leave the graph and run eagerly, with one scale for all layouts (see `attention_recipes`).
    if any(isinstance(size, torch.SymInt) for size in (*query.shape, *attention.key.shape)):
        return _DYNAMIC
    if not attention.fits_kernel():
        return "its inputs have unusual shapes or types"
    if mask is not None and mask.requires_grad and torch.is_grad_enabled():
        return "its mask needs a gradient"
    # Only the second run shows whether the mask needs a gradient, and both must drop the same weights.
    if attention.dropout and mask is not None and mask.is_floating_point():
        return "it has dropout in a reentrant checkpoint" if torch_internals.is_in_reentrant_checkpoint() else None
    return None


def _disagreement(attention: Attention) -> str | None:
    """Compare the two paths, once for each kind of input. Within a graph no value can be read."""
    if torch_internals.is_traced(attention.query):
        return None if all(_is_right.values()) else _DISAGREES
    with_backward = _has_backward(attention.query, attention.key, attention.value)
    # In lazy mode each check cuts the graph, which compiles anew.
    kind = attention.kind(with_sizes=not bridge.is_lazy()), with_backward
    if kind not in _is_right and not bridge.is_capturing():
        error = _measure(attention, with_backward)
        if error is not None:
            _is_right[kind] = error <= _TOLERANCES[attention.query.dtype]
            if not _is_right[kind]:
                _warn(attention, error)
    return None if _is_right.get(kind, True) else _DISAGREES


def _warn(attention: Attention, error: float) -> None:
    warnings.warn(
        f"The card's fused attention is off by {error:.2%} for queries of shape {list(attention.query.shape)} and keys"
        f" of shape {list(attention.key.shape)}, in {attention.query.dtype}. Such inputs take the plain path, which is"
        " slower and needs more memory. `use_fused_attention=False` sends all attention that way.",
        stacklevel=1,
    )


def _before_backward(gradient: Tensor) -> None:
    forget_masks_after_backward(gradient)
    if torch.is_grad_enabled():
        raise RuntimeError(
            "Fused attention cannot be differentiated twice (`create_graph=True`). Run the forward pass under"
            " `torch.nn.attention.sdpa_kernel(SDPBackend.MATH)`, or set `use_fused_attention=False`."
        )
