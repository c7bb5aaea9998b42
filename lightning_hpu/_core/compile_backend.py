"""`hpu_backend`, kept away from what it compiles wrongly or badly. Those operators run between the compiled parts."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx, nn
from torch.fx.passes.split_module import split_module

from lightning_hpu._core import torch_internals

_BACKEND = "hpu_backend"
_CALLS = ("call_function", "call_method", "call_module")


def compile_around_faults(graph: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    # The calls fall into stretches. Those with even numbers are compiled.
    stretches, number = {}, 0
    for node in graph.graph.nodes:
        if node.op in _CALLS and _must_run_eagerly(node) != number % 2:
            number += 1
        stretches[node] = number
    if number == 0:
        compiled: Callable[..., Any] = torch_internals.compile_backend(_BACKEND)(graph, inputs)
        return compiled
    whole = split_module(graph, graph, stretches.__getitem__, keep_original_order=True)
    for even in range(0, number + 1, 2):
        if (part := getattr(whole, f"submod_{even}", None)) is not None:
            setattr(whole, f"submod_{even}", _Stretch(part))
    return whole


class _Stretch(nn.Module):
    """Goes to the bridge's compiler at its first call, when its inputs are known. Dynamo's guards cover it."""

    def __init__(self, graph: fx.GraphModule) -> None:
        super().__init__()
        self._graph = graph
        self._compiled: Callable[..., Any] | None = None
        *_, output = graph.graph.nodes
        self._has_one_result = not isinstance(output.args[0], tuple)
        if self._has_one_result:  # the compiler takes only graphs that return a tuple
            output.args = (output.args,)
            graph.recompile()

    def forward(self, *inputs: Any) -> Any:
        if self._compiled is None:
            self._compiled = torch_internals.compile_backend(_BACKEND)(self._graph, list(inputs))
        results = self._compiled(*inputs)
        return results[0] if self._has_one_result else results


def _must_run_eagerly(node: fx.Node) -> bool:
    if node.op != "call_function":
        return False
    name = getattr(node.target, "__name__", "")
    is_collective = "c10d" in str(node.target)  # a compiled all-reduce is wrong for large batches
    is_upsampling = name == "interpolate" or "upsample" in name  # it would become slow indexing
    return is_collective or is_upsampling or any(map(_must_run_eagerly, _nested_nodes(node)))


def _nested_nodes(node: fx.Node) -> list[fx.Node]:
    """Those of the graphs that an autograd function or a checkpoint runs."""
    owner = node.graph.owning_module
    given = [getattr(owner, str(source.target), None) for source in node.all_input_nodes if source.op == "get_attr"]
    return [inner for graph in given if isinstance(graph, torch.fx.GraphModule) for inner in graph.graph.nodes]
