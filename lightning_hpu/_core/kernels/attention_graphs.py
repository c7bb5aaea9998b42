"""Prepares attention's mask outside compiled graphs, once for all layers.

Each compiled block would otherwise convert the mask of queries by keys itself, and keep its copy for the backward pass.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional as F

from lightning_hpu._core.kernels import attention, attention_inputs
from lightning_hpu._core.kernels.attention_inputs import Attention

_ARGUMENTS = "query", "key", "value", "attn_mask", "dropout_p", "is_causal"


def with_shared_masks(compiler: Callable[..., Any], traced: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    """Compile a graph of Dynamo's so that it takes each prepared mask as further inputs, which the result supplies."""
    placeholders = traced.graph.find_nodes(op="placeholder")
    calls = {node: call for node in traced.graph.nodes if (call := _outline(node))}
    if not (calls and attention.is_enabled):
        compiled: Callable[..., Any] = compiler(traced, inputs)
        return compiled

    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    graph.output(graph.graph_copy(traced.graph, copies))
    last = copies[placeholders[-1]]
    for node in calls:
        parts = []
        for name in ("additive", "sees_nothing"):
            with graph.inserting_after(last):
                parts.append(last := graph.placeholder(f"{node.name}_{name}"))
        copies[node].target, copies[node].args = _attend, (*parts, *copies[node].args)
    module = fx.GraphModule(traced, graph)
    outlines = [(placeholders.index(mask), query, key) for mask, query, key in calls.values()]
    compiled_once: list[Callable[..., Any]] = []

    def run(*given: Any) -> Any:
        prepared = [part for place, *shapes in outlines for part in _prepare(given[place], *shapes)]
        if not compiled_once:
            compiled_once.append(compiler(module, [*given, *prepared]))
        outputs = compiled_once[0](*given, *prepared)
        for output in outputs:
            if isinstance(output, Tensor) and output.grad_fn is not None:
                output.register_hook(attention_inputs.forget_masks_after_backward)
        return outputs

    return run


def _outline(node: fx.Node) -> tuple[fx.Node, Tensor, Tensor] | None:
    """If this is attention in training, with such a mask from outside, return that and empty queries and keys."""
    if node.target is not F.scaled_dot_product_attention:
        return None
    given: dict[str, Any] = dict(zip(_ARGUMENTS, node.args, strict=False)) | node.kwargs
    source = given.get("attn_mask")
    if source is None or source.op != "placeholder" or given.get("is_causal"):
        return None
    if any(user.target is not node.target for user in source.users):  # another might change it
        return None
    mask, key, output = (one.meta.get("example_value") for one in (source, given["key"], node))
    if mask is None or key is None or output is None or not mask.dim() == key.dim() == output.dim() == 4:
        return None
    if not all(type(size) is int for size in (*mask.shape, *key.shape, *output.shape)):
        return None
    is_dense = mask.shape[2] > 1 and mask.stride(2) != 0
    is_one_tile = mask.shape[2] * key.shape[2] * output.element_size() <= attention_inputs.MOST_MASK_BYTES
    is_usable = mask.device.type == "hpu" and mask.dtype in (torch.bool, output.dtype) and not mask.requires_grad
    if not (output.requires_grad and is_dense and is_one_tile and is_usable):
        return None
    query, key = (torch.empty(x.shape, dtype=output.dtype, device="meta", requires_grad=True) for x in (output, key))
    return source, query, key


def _prepare(mask: Tensor, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
    ((_, additive, sees_nothing),) = Attention(query, key, key, mask, 0.0, False, None, True).tiles()
    return additive, sees_nothing


def _attend(additive: Tensor, sees_nothing: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    with attention_inputs.prepared_as(additive, sees_nothing):
        return F.scaled_dot_product_attention(*args, **kwargs)
