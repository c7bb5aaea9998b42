"""One call of a function, recorded so that it can be replayed, forward and backward, like an ordinary operator."""

import gc
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from lightning_hpu._core import bridge, torch_internals
from lightning_hpu._core.torch_internals import tree_flatten, tree_unflatten


class RecordedCall:
    """Owns the graphs' buffers. Callers get copies, so what they keep survives the next replay.

    Capturing also executes, so it stands in for the first replay: running statistics and random draws advance once.
    `reject` is given the reason if the backward pass turns out to be one that cannot be captured.
    """

    def __init__(
        self, function: Callable[[Sequence[Tensor]], Any], inputs: Sequence[Tensor], reject: Callable[[str], None]
    ) -> None:
        self._reject = reject
        self._inputs = [given.detach().clone().requires_grad_(given.requires_grad) for given in inputs]
        # Saved tensors are buffers that replays refill, so autograd must not check their versions.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved), _capture() as self._forward:
            self._leaves, self._layout = tree_flatten(function(self._inputs))
        self._is_fresh = True
        self._outputs = [leaf for leaf in self._leaves if isinstance(leaf, Tensor)]
        self._parameters = _trained_leaves(self._outputs, apart_from=self._inputs)
        # One backward graph per set of outputs that get a gradient: parameters behind the others must get none.
        self._backward: dict[tuple[int, ...], tuple[Any, list[Tensor], Sequence[Tensor | None]]] = {}
        self._lease: Callable[[], object | None] = lambda: None

    @property
    def is_busy(self) -> bool:
        """Whether a backward pass may still need the activations, which a replay would overwrite."""
        return self._lease() is not None

    def __call__(self, inputs: Sequence[Tensor]) -> Any:
        outputs = iter(_Replay.apply(self, *inputs, *self._parameters))
        leaves = [next(outputs) if isinstance(leaf, Tensor) else leaf for leaf in self._leaves]
        return tree_unflatten(leaves, self._layout)

    def _run_forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        if not self._is_fresh:
            _fill(self._inputs, inputs)
            self._forward.replay()
        self._is_fresh = False
        return tuple(output.clone() for output in self._outputs)

    def _run_backward(self, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        arrived = {index: grad for index, grad in enumerate(grads) if grad is not None}
        key = tuple(arrived)
        if key in self._backward:
            graph, buffers, results = self._backward[key]
            _fill(buffers, list(arrived.values()))
            graph.replay()
        else:
            results = self._try_and_capture_backward(key, [grad.clone() for grad in arrived.values()])
        # Autograd may keep an input's gradient. A parameter's it copies or adds, since we still refer to it.
        split = len(self._inputs)
        return [*(None if grad is None else grad.clone() for grad in results[:split]), *results[split:]]

    def _try_and_capture_backward(self, outputs: tuple[int, ...], buffers: list[Tensor]) -> Sequence[Tensor | None]:
        """A fallback to the CPU would be fatal within a capture, and the forward pass does not show it."""
        fallbacks = bridge.cpu_fallbacks()
        results = self._differentiate(outputs, buffers)
        if fallen := [name for name, count in bridge.cpu_fallbacks().items() if count != fallbacks.get(name)]:
            self._reject(f"runs `{fallen[0]}` on the CPU in its backward pass")
            return results
        with _capture() as graph:
            results = self._differentiate(outputs, buffers)
        self._backward[outputs] = graph, buffers, results
        return results

    def _differentiate(self, outputs: tuple[int, ...], grads: list[Tensor]) -> list[Tensor | None]:
        sources = [*self._inputs, *self._parameters]
        wanted = [source for source in sources if source.requires_grad]
        ends = [self._outputs[index] for index in outputs]
        found = iter(torch.autograd.grad(ends, wanted, grads, retain_graph=True, allow_unused=True))
        return [next(found) if source.requires_grad else None for source in sources]


class _Lease:
    """Lives as long as a backward pass may come."""


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: RecordedCall, *sources: Tensor) -> tuple[Tensor, ...]:
        outputs = call._run_forward(sources[: len(call._inputs)])
        pairs = zip(outputs, call._outputs, strict=True)
        ctx.mark_non_differentiable(*(output for output, recorded in pairs if not recorded.requires_grad))
        ctx.set_materialize_grads(False)
        ctx.call, ctx.lease = call, _Lease()
        call._lease = weakref.ref(ctx.lease)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "HPU graphs cannot differentiate twice (`create_graph=True`, as in a gradient penalty)."
                ' Set `use_hpu_graphs="inference"`.'
            )
        if ctx.lease is None:
            raise RuntimeError("Trying to backward through an HPU graph a second time. Pass `retain_graph=True`.")
        if not torch_internals.backward_retains_graph():
            ctx.lease = None
        return None, *ctx.call._run_backward(grads)


@contextmanager
def _capture() -> Iterator[Any]:
    graph = bridge.hpu().HPUGraph()
    # In the bridge, destroying any graph ends the current capture, so none may be collected meanwhile.
    collecting = gc.isenabled()
    gc.disable()
    graph.capture_begin()
    try:
        yield graph
    finally:
        graph.capture_end()
        if collecting:
            gc.enable()


def _fill(buffers: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    for buffer, value in zip(buffers, values, strict=True):
        buffer.copy_(value)


def _trained_leaves(outputs: Sequence[Tensor], apart_from: Sequence[Tensor]) -> list[Tensor]:
    """The parameters that these outputs depend on."""
    excluded = {id(tensor) for tensor in apart_from}
    pending: list[Any] = [torch.autograd.graph.get_gradient_edge(out).node for out in outputs if out.requires_grad]
    seen, leaves = set(), []
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        pending += [parent for parent, _ in node.next_functions]
        if hasattr(node, "variable") and id(node.variable) not in excluded:
            leaves.append(node.variable)
    return leaves
