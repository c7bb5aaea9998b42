"""Gives a compiled backward pass what autograd has: a second derivative, and no gradient for what was not used."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from lightning_hpu._core import torch_internals
from lightning_hpu._core.compilation import _internals

Gradients = tuple[Tensor | None, ...]

_REFUSAL = (
    "A compiled region cannot be differentiated twice (`create_graph=True`) if it draws random numbers, changes its"
    " inputs, is checkpointed or calls a custom autograd function. Give the model a leaf as its input"
    " (`x.detach().requires_grad_()`), or set `torch_compile=False` in the `GaudiConfig`."
)
_FREED = (
    "An earlier backward pass through some outputs of a compiled region has freed what all of them had saved. Pass"
    " `retain_graph=True` to that one, or set `torch_compile=False` in the `GaudiConfig`."
)


def refuse_second_derivative(outputs: Sequence[Any]) -> None:
    """Have a backward pass through these outputs raise if it is given `create_graph=True`."""

    def refuse(_: Tensor) -> None:
        if torch.is_grad_enabled():
            raise RuntimeError(_REFUSAL)

    for output in outputs:
        if getattr(output, "grad_fn", None) is not None:
            output.register_hook(refuse)


class Wiring:
    """How autograd has connected one run's outputs to its inputs, all of which are given by their places.

    Attributes:
        needs: For each output, the inputs to which it gives a gradient.
        outputs: For each gradient that the compiled backward pass takes, its output, if the caller gets that one.
        inputs: For each gradient that the compiled backward pass gives, its input.
    """

    def __init__(self, outputs: Sequence[Any], sources: dict[Any, int]) -> None:
        nodes = [getattr(output, "grad_fn", None) for output in outputs]
        self.needs = [_reached(node, sources) for node in nodes]
        self.outputs: dict[int, int] = {}
        self.inputs: list[int | None] = []
        for place, node in enumerate(nodes):
            if _internals.is_compiled_backward(node):
                self.outputs[outputs[place].output_nr] = place
                self.inputs = [sources.get(source) for source, _ in node.next_functions]  # type: ignore[union-attr]


class Backward:
    """Corrects the gradients of one compiled graph's calls."""

    def __init__(self, graph: fx.GraphModule, plain: Wiring, compiled: Wiring, is_repeatable: bool) -> None:
        self._graph, self._is_repeatable = graph, is_repeatable
        self._outputs, self._inputs = compiled.outputs, compiled.inputs
        self._needs = {number: plain.needs[place] for number, place in compiled.outputs.items()}

    def attach(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        """Watch the backward pass of this call."""
        if self._outputs and (node := outputs[next(iter(self._outputs.values()))].grad_fn) is not None:
            # Holding the inputs would undo what a checkpoint saves.
            is_held = self._is_repeatable and not torch_internals.has_saved_tensor_hooks()
            node.register_hook(partial(self._correct, [_Call(inputs)] if is_held else []))

    def _correct(self, held: list["_Call"], given: Gradients, taken: Gradients) -> Gradients | None:
        arrived = {number: gradient for number, gradient in enumerate(taken) if gradient is not None}
        is_known = arrived.keys() <= self._outputs.keys()
        if torch.is_grad_enabled():  # that is `create_graph=True`
            if not (held and is_known and held[0].is_unchanged()):
                raise RuntimeError(_REFUSAL)
            found = held[0].differentiate(self._graph, {self._outputs[n]: gradient for n, gradient in arrived.items()})
            return tuple(None if old is None else found.get(at) for at, old in zip(self._inputs, given, strict=True))
        if not torch_internals.backward_retains_graph():
            held.clear()
            if len(arrived) < len(taken):
                _internals.running_node().register_prehook(_refuse_freed)
        if not is_known or len(arrived) == len(taken):
            return None
        # The graph has taken zeros for the missing gradients, and an optimizer would decay the weights behind those.
        used = set().union(*(self._needs[number] for number in arrived))
        return tuple(old if at in used else None for at, old in zip(self._inputs, given, strict=True))


class _Call:
    """The inputs and the autocast of one call, from which the plain operators can repeat it."""

    def __init__(self, inputs: Sequence[Any]) -> None:
        self._inputs, self._versions = inputs, _versions(inputs)
        self._autocast = torch.get_autocast_dtype("hpu"), torch.is_autocast_enabled("hpu")

    def is_unchanged(self) -> bool:
        return _versions(self._inputs) == self._versions

    def differentiate(self, graph: fx.GraphModule, gradients: dict[int, Tensor]) -> dict[int | None, Tensor | None]:
        """Return the inputs' gradients for those of the outputs, in a form that can be differentiated again."""
        inputs = [_stand_in(x) if isinstance(x, Tensor) else x for x in self._inputs]
        with torch.autocast("hpu", *self._autocast):
            outputs = graph.forward(*inputs)
        ends = [place for place in gradients if outputs[place].requires_grad]
        wanted = {place: x for place, x in enumerate(inputs) if isinstance(x, Tensor) and x.requires_grad}
        if not ends:
            return {}
        found = torch.autograd.grad(
            [outputs[place] for place in ends],
            list(wanted.values()),
            [gradients[place] for place in ends],
            create_graph=True,
            allow_unused=True,
        )
        return dict(zip(wanted, found, strict=True))


def _refuse_freed(_: Gradients) -> None:
    raise RuntimeError(_FREED)


def _stand_in(tensor: Tensor) -> Tensor:
    """Return a view at which autograd can stop, or a copy of what may be a normalisation's running statistic."""
    if tensor.requires_grad:
        return tensor.view_as(tensor)
    return tensor.clone() if tensor.dim() <= 1 else tensor


def _versions(inputs: Sequence[Any]) -> list[int]:
    """Leave out what may be a running statistic, which a later call of the same layer changes."""
    tensors = (x for x in inputs if isinstance(x, Tensor) and (x.requires_grad or x.dim() > 1))
    return [torch_internals.version(x) for x in tensors if not x.is_inference()]


def _reached(start: Any, sources: dict[Any, int]) -> set[int]:
    pending, seen = [start], set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
    return {place for node, place in sources.items() if node in seen}
