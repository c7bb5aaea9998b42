"""`hpu_backend`, kept away from what it compiles wrongly or badly. Those operators run between the compiled parts."""

import operator
import os
import warnings
from collections.abc import Callable, Container, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.passes.split_module import split_module
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from lightning_hpu._core import torch_internals

Compiler = Callable[[fx.GraphModule, list[Any]], Callable[..., Any]]

_BACKEND = "hpu_backend"
_BUFFER_MARK = "_buffers_"  # in the name that Dynamo gives an input
_CALLS = ("call_function", "call_method", "call_module")
_CHECKPOINT_MARK = "tag_activation_checkpoint"
_MOST_SHAPES = 32  # of a graph that Dynamo has made symbolic
_BRIDGE_DEFAULTS = {
    # These three passes break some graphs with einsum or convolutions.
    "PT_HPU_DISABLE_pass_remove_unnecessary_bmm_view": "1",
    "PT_HPU_DISABLE_pass_weight_permutation": "1",
    "PT_HPU_DISABLE_pass_batch_as_strided_groups": "1",
    # Or one region could take an input's memory for scratch while another still needs it.
    "PT_HPU_ENABLE_SYNAPSE_INPUT_REUSE": "0",
}


def set_bridge_defaults() -> None:
    """Set the variables under which the bridge compiles rightly, unless the user has. It reads them as it compiles."""
    for name, value in _BRIDGE_DEFAULTS.items():
        os.environ.setdefault(name, value)


def summary(error: Exception) -> str:
    """Return the first line of an error's message."""
    error = getattr(error, "inner_exception", error)  # Dynamo wraps what a backend raises
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__


def compile_as_it_is(graph: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    """Hand a graph to the bridge's compiler."""
    compiled: Callable[..., Any] = torch_internals.compile_backend(_BACKEND)(graph, inputs)
    return compiled


def compile_around_faults(
    graph: fx.GraphModule, inputs: list[Any], compiler: Compiler = compile_as_it_is, ends: Container[fx.Node] = ()
) -> Callable[..., Any]:
    """Compile a graph of Dynamo's for the card, always with static shapes: some kernels fail on symbolic ones.

    `compiler` gets each stretch of the graph, and a new stretch begins after each node of `ends`.
    """
    set_bridge_defaults()
    _restore_checkpoints(graph, compiler)
    is_symbolic = any(_is_symbolic(node.meta.get("example_value")) for node in graph.graph.nodes)
    # The calls fall into stretches. Those with even numbers are compiled.
    stretches, number, has_ended = {}, 0, False
    for node in graph.graph.nodes:
        if node.op in _CALLS and not _unpacks(node):
            if _must_run_eagerly(node) != number % 2:
                number += 1
            elif has_ended:
                number += 2
            has_ended = False
        has_ended |= node in ends
        stretches[node] = number
    if number == 0 and is_symbolic:
        return _Stretch(graph, compiler, is_symbolic=True)
    if number == 0:
        return compiler(graph, inputs)
    for node in graph.graph.nodes:  # or a size that depends on values would be passed to the stretch that computes it
        if node.op in _CALLS and _is_symbolic(node.meta.get("example_value")):
            del node.meta["example_value"]
    whole = split_module(graph, graph, stretches.__getitem__, keep_original_order=True)
    for even in range(0, number + 1, 2):
        if (part := getattr(whole, f"submod_{even}", None)) is not None:
            setattr(whole, f"submod_{even}", _Stretch(part, compiler, is_symbolic=is_symbolic))
    return whole.forward


def _restore_checkpoints(graph: fx.GraphModule, compiler: Compiler) -> None:
    """Put real checkpoints for Dynamo's marks, which would draw other numbers in an uncompiled rerun."""
    marks = [node for node in graph.graph.nodes if getattr(node.target, "__name__", "") == _CHECKPOINT_MARK]
    for node in marks:
        source, *inputs = node.args
        name = f"checkpoint_{node.name}"
        graph.add_module(name, _Checkpoint(getattr(graph, source.target), compiler))
        node.op, node.target, node.args, node.kwargs = "call_module", name, tuple(inputs), {}
        graph.graph.erase_node(source)
    if marks:
        graph.recompile()


class _Checkpoint(nn.Module):
    """Runs a compiled graph, and runs it again in the backward pass in place of keeping its activations."""

    def __init__(self, graph: fx.GraphModule, compiler: Compiler) -> None:
        super().__init__()
        self._compile = partial(compile_around_faults, graph, compiler=compiler)
        self._compiled: Callable[..., Any] | None = None
        names = enumerate(node.name for node in graph.graph.find_nodes(op="placeholder"))
        self._buffer_places = [place for place, name in names if _BUFFER_MARK in name]

    def forward(self, *inputs: Any) -> Any:
        if self._compiled is None:
            self._compiled = self._compile(list(inputs))
        # As in plain eager mode, buffers are no arguments, which must stay unchanged, and the rerun updates them again.
        compiled, buffers = self._compiled, {place: inputs[place] for place in self._buffer_places}
        arguments = (None if place in buffers else x for place, x in enumerate(inputs))

        def run(*given: Any) -> Any:
            return compiled(*(buffers.get(place, x) for place, x in enumerate(given)))

        with set_checkpoint_early_stop(not buffers):  # a compiled graph may write them after it has saved all else
            return checkpoint(run, *arguments, use_reentrant=False)


class _Stretch(nn.Module):
    """Goes to the bridge's compiler when it is called, as its inputs are then known: once for each of their shapes."""

    def __init__(self, graph: fx.GraphModule, compiler: Compiler, *, is_symbolic: bool) -> None:
        super().__init__()
        self._graph, self._compiler, self._is_symbolic = graph, compiler, is_symbolic
        self._compiled: dict[Hashable, Callable[..., Any]] = {}
        *_, output = graph.graph.nodes
        self._has_one_result = not isinstance(output.args[0], tuple)
        if self._has_one_result:  # the compiler takes only graphs that return a tuple
            output.args = (output.args,)
            graph.recompile()

    def forward(self, *inputs: Any) -> Any:
        # Dynamo's guards cover all else.
        key = tuple(map(_signature, torch_internals.tree_leaves(inputs))) if self._is_symbolic else ()
        if key not in self._compiled and len(self._compiled) < _MOST_SHAPES:
            self._compiled[key] = self._compiler(self._graph, list(inputs))
            if len(self._compiled) == _MOST_SHAPES:
                warnings.warn(
                    f"A graph has been compiled for {_MOST_SHAPES} shapes or values of its numbers, and runs uncompiled"
                    " for further ones. Pad to a few shapes, and pass numbers that change as tensors.",
                    stacklevel=1,
                )
        results = self._compiled.get(key, self._graph)(*inputs)
        return results[0] if self._has_one_result else results


def _signature(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return value.shape, value.stride()
    return value if isinstance(value, int | float | tuple) else None


def _is_symbolic(value: Any) -> bool:
    numbers = value.shape if isinstance(value, Tensor) else [value]
    return any(isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool) for number in numbers)


def _unpacks(node: fx.Node) -> bool:
    """Whether it only takes one of several results, and so belongs with the call that gave them."""
    source = node.args[0] if node.target is operator.getitem else None
    return isinstance(source, fx.Node) and isinstance(source.meta.get("example_value"), tuple | list)


def _must_run_eagerly(node: fx.Node) -> bool:
    if node.target == "item" or node.meta.get("unbacked_bindings"):  # later shapes or numbers depend on its values
        return True
    if node.op == "call_module":
        return isinstance(getattr(node.graph.owning_module, str(node.target), None), _Checkpoint)
    if node.op != "call_function":
        return False
    name = getattr(node.target, "__name__", "")
    is_collective = "c10d" in str(node.target)  # a compiled all-reduce is wrong for large batches
    is_upsampling = name == "interpolate" or "upsample" in name  # it would become slow indexing
    return is_collective or is_upsampling or any(map(_must_run_eagerly, _nested_nodes(node)))


def _nested_nodes(node: fx.Node) -> list[fx.Node]:
    """Those of the graphs that an autograd function runs."""
    owner = node.graph.owning_module
    given = [getattr(owner, str(source.target), None) for source in node.all_input_nodes if source.op == "get_attr"]
    return [inner for graph in given if isinstance(graph, torch.fx.GraphModule) for inner in graph.graph.nodes]
