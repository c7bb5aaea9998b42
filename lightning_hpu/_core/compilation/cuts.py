"""Finds the nodes after which a compiled graph must end, because autograd takes a whole graph as one step."""

import itertools
import operator

import torch
from torch import fx

from lightning_hpu._core import torch_internals


def after_used_outputs(graph: fx.Graph) -> set[fx.Node]:
    """Return the outputs that the graph also uses. Within one graph, their hooks would miss a part of the gradient."""
    return {node for node in graph.output_node().all_input_nodes if len(node.users) > 1 and _has_gradient(node)}


def between_independent_parts(graph: fx.Graph) -> set[fx.Node]:
    """Separate outputs whose gradients pass through no common operator, so that each can have its own backward pass."""
    if not torch.is_grad_enabled():
        return set()
    parts: dict[fx.Node, fx.Node] = {}  # each part is known by one of its outputs
    for output in graph.output_node().all_input_nodes:
        pending = [output]
        while pending:
            node = pending.pop()
            if node not in parts and node.op.startswith("call") and _has_gradient(node):
                parts[node] = output
                pending += [*node.all_input_nodes, *node.users]
    ordered = (node for node in graph.nodes if node in parts)
    return {node for node, following in itertools.pairwise(ordered) if parts[node] is not parts[following]}


def _has_gradient(node: fx.Node) -> bool:
    if node.target is operator.setitem:  # it gives nothing, and changes its first argument
        return _has_gradient(node.all_input_nodes[0])
    values = torch_internals.tree_leaves(node.meta.get("example_value"))
    return any(getattr(value, "requires_grad", False) for value in values)
