"""Compiles a traced graph at its first call, and uses the result only once it has agreed with the plain operators.

A graph is a function of tensors alone: it holds no Python, no hook and no collective. So it can be tried without anyone
noticing, and a rank on which it runs uncompiled stays in step with the others.
"""

import threading
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, fx

from lightning_hpu._core import compile_backend, kernels, torch_internals
from lightning_hpu._core.compilation import _internals, backward, cuts, trial
from lightning_hpu._core.kernels.attention_graphs import with_shared_masks


class _Thread(threading.local):
    """What the graphs must know of the call that they are a part of."""

    def __init__(self) -> None:
        self.warn: Callable[[str], None] = lambda _: None  # names the running region
        self.has_cache = False  # of keys and values, which are outputs that nobody differentiates by


thread = _Thread()
_MOST_TRIALS = 3  # that the plain operators do not survive
_graphs: WeakValueDictionary[Hashable, "_Graph"] = WeakValueDictionary()


def backend(graph: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    """Serve as Dynamo's backend for regions."""
    if any(isinstance(used, deque) for used in _internals.mutable_objects_of_trace()):
        raise NotImplementedError("it uses a deque, whose `maxlen` Dynamo ignores")
    ends = cuts.between_independent_parts(graph.graph)
    if not thread.has_cache:
        ends |= cuts.after_used_outputs(graph.graph)
    return compile_backend.compile_around_faults(graph, inputs, partial(with_shared_masks, _at_first_call), ends)


def _at_first_call(traced: fx.GraphModule, _: list[Any]) -> Callable[..., Any]:
    graph: _Graph | None = None

    def run(*inputs: Any) -> Any:
        nonlocal graph
        if graph is None:  # blocks that know their place in the model are traced apart, but give equal graphs
            graph = _graphs.setdefault(_identity(traced, inputs), _Graph(traced))
        return graph(inputs)

    return run


class _Graph:
    def __init__(self, traced: fx.GraphModule) -> None:
        self._plain = traced
        self._compiled: Callable[..., Any] | None = None
        self._fault: str | None = None
        self._trials = 0
        self._has_functions = any(map(_internals.is_autograd_function, traced.graph.nodes))

    def __call__(self, inputs: Sequence[Any]) -> Any:
        if self._compiled is None and self._fault is None and (obstacle := self._try(inputs)):
            outputs = self._run_plainly(inputs)  # which raises if the fault is the caller's
            self._trials += 1
            if self._trials == _MOST_TRIALS:
                self._fault = f"it cannot be checked: {obstacle}"
            return outputs
        if self._fault is not None:
            thread.warn(f"runs uncompiled, which is slower on a card, because {self._fault}")
        # The two runs of a reentrant checkpoint are two graphs, which need not draw the same numbers.
        if self._compiled is None or (self._draws and torch_internals.is_in_reentrant_checkpoint()):
            return self._run_plainly(inputs)
        outputs = self._compiled(*inputs)
        self._backward.attach(inputs, outputs)
        return outputs

    def _run_plainly(self, inputs: Sequence[Any]) -> Any:
        outputs = self._plain.forward(*inputs)
        if self._has_functions:
            backward.refuse_second_derivative(outputs)
        return outputs

    def _try(self, inputs: Sequence[Any]) -> str | None:
        """Compile and check the graph. If its plain operators fail, return their error and decide nothing."""
        tensors = [x for x in inputs if isinstance(x, Tensor)]
        if any(map(torch_internals.is_transformed, tensors)):  # their collectives would lie within the graph
            self._fault = "it works on sharded tensors."
            return None
        attempt = trial.Trial(inputs)
        try:
            expected = attempt.run_plainly(self._plain)
        except Exception as error:
            return compile_backend.summary(error)
        try:
            with _internals.backward_without_autocast():
                compiled, actual = attempt.check(self._plain, expected, compile_backend.compile_as_it_is)
        except trial.MismatchError as error:
            self._fault = f"its compiled graph differs from plain eager mode in {error}."
        except Exception as error:
            self._fault = f"it failed to compile: {type(error).__name__}: {compile_backend.summary(error)}"
        else:
            self._compiled, self._draws = compiled, attempt.effects.draws
            is_repeatable = attempt.effects.is_repeatable and not self._has_functions
            self._backward = backward.Backward(self._plain, expected.wiring, actual.wiring, is_repeatable)
        return None


def _identity(traced: fx.GraphModule, inputs: Sequence[Any]) -> Hashable:
    """Return what two graphs have in common if one can stand for the other."""
    nodes = list(traced.graph.nodes)
    if any(node.op in ("get_attr", "call_module") for node in nodes) or not all(isinstance(x, Tensor) for x in inputs):
        return traced
    if any(torch_internals.is_transformed(x) or x.layout != torch.strided for x in inputs):
        return traced
    places: dict[fx.Node, Any] = {node: (Ellipsis, "node", place) for place, node in enumerate(nodes)}
    calls = [
        (node.op, node.target, repr(fx.map_arg((node.args, node.kwargs), places.__getitem__)))
        for node in nodes
        if node.op != "placeholder"
    ]
    memory = [torch_internals.storage_key(x) for x in inputs]
    first_users = {key: place for place, key in reversed(list(enumerate(memory)))}
    layouts = [(x.shape, x.stride(), x.storage_offset(), x.dtype, x.device, x.requires_grad) for x in inputs]
    modes = (
        *(torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) for device in ("hpu", "cpu")),
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.get_default_dtype(),
        torch.are_deterministic_algorithms_enabled(),
        *torch_internals.attention_backends(),
        repr(kernels.settings),
        torch_internals.compile_backend("hpu_backend"),
    )
    return *calls, *layouts, *map(first_users.get, memory), modes
