"""HPU graphs and the bridge's three wrappers, with the pitfalls that they have on a card."""

import copy
import functools
import inspect
from collections import UserDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from lightning_hpu.emulator.capture import Capture
from lightning_hpu.emulator.runtime import core

from ..utils.internal import is_lazy

__all__ = [
    "HPUGraph",
    "ModuleCacher",
    "graph",
    "is_current_stream_capturing",
    "make_graphed_callables",
    "wrap_in_hpu_graph",
]


class HPUGraph:
    def __init__(self) -> None:
        self._capture = Capture()

    def capture_begin(self) -> None:
        if not is_lazy():
            raise RuntimeError("HPU graphs need lazy mode: set PT_HPU_LAZY_MODE=1.")
        self._capture.begin()

    def capture_end(self) -> None:
        self._capture.end()

    def replay(self, asynchronous: bool = False) -> None:
        self._capture.replay()

    def reset(self) -> None:
        self._capture.destroy()


def is_current_stream_capturing() -> bool:
    return bool(core.capturing())


@contextmanager
def graph(hpu_graph: HPUGraph, stream: Any = None) -> Iterator[None]:
    core.wait()
    with _capture(hpu_graph):
        yield


@contextmanager
def _capture(hpu_graph: HPUGraph) -> Iterator[None]:
    hpu_graph.capture_begin()
    try:
        yield
    finally:
        hpu_graph.capture_end()


def _cache_key(value: Any) -> Hashable:
    """Shapes, layouts and other values. Neither dtypes nor the module's training mode."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.storage_offset()
    if isinstance(value, dict | UserDict):
        return _cache_key(list(value.items()))
    if isinstance(value, list | tuple):
        return torch.is_autocast_enabled("hpu"), *map(_cache_key, value)
    return hash(value)


def _copy_inputs(recorded: Any, given: Any) -> None:
    """Reaches into dicts, lists, tuples and dataclasses. Tensors in anything else keep their first values."""
    if isinstance(recorded, Tensor):
        recorded.copy_(given)
    elif isinstance(recorded, dict):
        _copy_inputs(list(recorded.values()), list(given.values()))
    elif isinstance(recorded, list | tuple):
        for pair in zip(recorded, given, strict=True):
            _copy_inputs(*pair)
    elif hasattr(recorded, "__dataclass_fields__"):
        _copy_inputs(vars(recorded), vars(given))


def wrap_in_hpu_graph(
    module: Any,
    asynchronous: bool = False,
    disable_tensor_cache: bool = False,
    dry_run: bool | None = False,
    max_graphs: int | None = None,
) -> Any:
    """The first call's inputs and outputs become the graph's buffers, and later calls overwrite them."""
    stock = module.forward
    cache: dict[Hashable, tuple[HPUGraph, Any, Any]] = {}

    @functools.wraps(stock)
    def forward(*args: Any, **kwargs: Any) -> Any:
        key = _cache_key((args, kwargs))
        if key in cache:
            recorded, inputs, outputs = cache[key]
            _copy_inputs(inputs, (args, kwargs))
            recorded.replay()
            return outputs
        if len(cache) == max_graphs:
            return stock(*args, **kwargs)
        with _capture(recorded := HPUGraph()):
            outputs = stock(*args, **kwargs)
        cache[key] = recorded, (args, kwargs), outputs
        return outputs

    module.forward = forward
    module.clear_cache = cache.clear
    return module


def make_graphed_callables(callables: Any, sample_args: Any, warmups: int = 0, allow_unused_input: bool = False) -> Any:
    """Outputs and gradients alias the graphs' buffers."""
    if isinstance(callables, tuple):
        pairs = zip(callables, sample_args, strict=True)
        return tuple(make_graphed_callables(*pair, warmups, allow_unused_input) for pair in pairs)
    if not all(isinstance(argument, Tensor) for argument in sample_args):
        raise AssertionError("sample_args must be a tuple of tensors.")
    if not isinstance(callables, nn.Module):
        return _graph_both_passes(callables, sample_args, (), allow_unused_input)
    module = callables
    if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks:
        raise AssertionError("Modules must not have hooks when they are graphed.")
    stock, training = module.forward, module.training
    graphed = _graph_both_passes(stock, sample_args, tuple(module.parameters()), allow_unused_input)
    module.forward = lambda *args: (graphed if module.training == training else stock)(*args)
    return module


def _graph_both_passes(
    function: Callable[..., Any], inputs: tuple[Tensor, ...], parameters: tuple[Tensor, ...], allow_unused: bool
) -> Callable[..., Any]:
    with graph(forward_graph := HPUGraph()):
        leaves, layout = tree_flatten(function(*inputs))
    outputs = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    output_grads = {i: torch.zeros_like(output) for i, output in enumerate(outputs) if output.requires_grad}
    sources = (*inputs, *parameters)
    with graph(backward_graph := HPUGraph()):
        found = torch.autograd.grad(
            [outputs[i] for i in output_grads],
            [source for source in sources if source.requires_grad],
            list(output_grads.values()),
            materialize_grads=allow_unused,
        )
    remaining = iter(found)
    source_grads = [next(remaining) if source.requires_grad else None for source in sources]

    class Replay(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *given: Tensor) -> tuple[Tensor, ...]:
            _copy_inputs(inputs, given[: len(inputs)])
            forward_graph.replay()
            return tuple(output.detach() for output in outputs)

        @staticmethod
        def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
            _copy_inputs(list(output_grads.values()), [grads[i] for i in output_grads])
            backward_graph.replay()
            return tuple(None if grad is None else grad.detach() for grad in source_grads)

    def graphed(*given: Tensor) -> Any:
        results = iter(Replay.apply(*given, *parameters))
        return tree_unflatten([next(results) if isinstance(leaf, Tensor) else leaf for leaf in leaves], layout)

    return graphed


class ModuleCacher:
    """Graphs forward and backward, for each new input, while the model trains with gradients enabled."""

    def __init__(self, max_graphs: int = 10) -> None:
        self.max_graphs = max_graphs

    def __call__(
        self,
        model: Any,
        use_lfu: bool = False,
        inplace: bool = True,
        allow_unused_input: bool = False,
        asynchronous: bool = False,
        have_grad_accumulation: bool = False,
    ) -> Any:
        if use_lfu:
            raise NotImplementedError("The emulator has no `use_lfu`.")
        if isinstance(model, nn.parallel.DistributedDataParallel):
            raise AssertionError("Apply ModuleCacher before DistributedDataParallel.")
        stock = model.forward
        if any(p.kind in (p.VAR_POSITIONAL, p.POSITIONAL_ONLY) for p in inspect.signature(stock).parameters.values()):
            raise AssertionError("ModuleCacher supports neither *args nor positional-only parameters.")
        model = model if inplace else copy.copy(model)
        cache: dict[Hashable, Callable[..., Any]] = {}
        micro_batch = 0

        def forward(*args: Any, **kwargs: Any) -> Any:
            key = _cache_key((args, kwargs)), have_grad_accumulation and micro_batch == 0
            full = key not in cache and len(cache) >= self.max_graphs
            if full or not (model.training and torch.is_grad_enabled() and is_lazy()):
                return stock(*args, **kwargs)
            leaves, _ = tree_flatten((args, kwargs))
            tensors = tuple(leaf for leaf in leaves if isinstance(leaf, Tensor))
            if key not in cache:
                cache[key] = _graph_both_passes(
                    lambda *_: stock(*args, **kwargs), tensors, tuple(model.parameters()), allow_unused_input
                )
            return cache[key](*tensors)

        def set_iteration_count(iter_num: int) -> None:
            nonlocal micro_batch
            micro_batch = iter_num

        model.forward, model.set_iteration_count = forward, set_iteration_count
        return model
