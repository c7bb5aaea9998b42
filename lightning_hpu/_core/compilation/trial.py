"""Compares a compiled graph with the plain operators, forward and backward, and leaves no trace of that.

Both run on the real inputs' memory, one after the other. What they overwrite waits on the host, and so do their
results, so a trial needs no more of the card's memory than the real call and its gradients.
"""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from lightning_hpu._core import bridge, stalls, torch_internals
from lightning_hpu._core.compilation.backward import Wiring
from lightning_hpu._core.compile_backend import Compiler

_MOST_COMPARED = 1 << 20  # elements of one tensor
# Errors that always pass, as a share of the result, in float32 and in shorter types.
_OUTPUT_TOLERANCES, _GRADIENT_TOLERANCES = (1e-3, 2e-2), (1e-2, 0.1)
# A compiled graph rounds at other places, and a deep network may magnify that a hundredfold. So a larger error passes
# if the plain result moves by a share of it when the weights change in their last place.
_LAST_PLACES, _SHARE_OF_ERROR = (2**-22, 2**-7), 1 / 3
_VARIATIONS = 8
# A gradient may be nothing but rounding, as that of a bias before a normalisation is. So errors are measured against
# no less than this share of the largest gradient.
_SHARE_OF_LARGEST = 0.05
_DRAWS = {"rand", "randn", "rand_like", "randn_like", "bernoulli", "bernoulli_", "normal_", "uniform_"}
# The place of the argument. The last is attention with a prepared mask, from `kernels.attention_graphs`.
_ATTENTION_DROPOUT = {"scaled_dot_product_attention": 4, "multi_head_attention_forward": 10, "_attend": 6}


class MismatchError(ArithmeticError):
    """Says which result of a compiled graph is wrong."""


@dataclass
class Effects:
    """What a graph does apart from computing its outputs."""

    draws: bool = False
    writes: bool = False  # to inputs other than the statistics of a normalisation

    @property
    def is_repeatable(self) -> bool:
        """Whether a second run gives the outputs of the first."""
        return not (self.draws or self.writes)


class Run(NamedTuple):
    """Samples, on the host, of all that one run has computed."""

    outputs: list[Tensor | None]
    written: dict[int, Tensor | None]  # by the place among the inputs
    gradients: list[Tensor | None]
    wiring: Wiring


class Trial:
    """Runs graphs on one call's inputs."""

    def __init__(self, inputs: Sequence[Any]) -> None:
        self.effects = Effects()
        self._inputs = inputs
        self._originals: dict[int, Tensor] = {}
        self._is_short = False

    def run_plainly(self, graph: fx.GraphModule) -> Run:
        """Run the graph's operators one by one, and learn its effects."""
        names = [node.name for node in graph.graph.find_nodes(op="placeholder")]
        places: dict[int, list[int]] = {}
        for place, x in enumerate(self._inputs):
            if isinstance(x, Tensor) and x.layout == torch.strided:
                places.setdefault(torch_internals.storage_key(x), []).append(place)

        def before_write(target: Tensor, is_statistic: bool) -> None:
            for place in places.get(torch_internals.storage_key(target), ()):
                self.effects.writes |= not (is_statistic or "num_batches_tracked" in names[place])
                if place not in self._originals:
                    self._originals[place] = self._inputs[place].detach().to("cpu", copy=True)

        def watched(*inputs: Any) -> Any:
            states = _random_states()
            with _Writes(before_write) as watcher:
                outputs = graph.forward(*inputs)
            self._is_short = watcher.is_short
            self.effects.draws = not all(map(torch.equal, states, _random_states()))
            return outputs

        return self._run(watched)

    def check(self, graph: fx.GraphModule, expected: Run, compiler: Compiler) -> tuple[Callable[..., Any], Run]:
        """Return the compiled graph and its run, or raise a `MismatchError`."""
        compiled = self._compile(graph, compiler)
        actual = self._run(compiled)
        errors = self._errors(actual, expected)
        if errors and self.effects.draws and all(map(math.isfinite, errors.values())):
            # A card's compiled graphs draw other numbers than its plain operators. So compare a graph that draws none.
            graph = _without_draws(graph)
            expected = self._run(graph.forward)
            errors = self._errors(self._run(self._compile(graph, compiler)), expected)
        for variation in range(1, 1 + _VARIATIONS):
            if errors:
                noise = self._errors(self._run(graph.forward, variation), expected, tolerant=False)
                errors = {name: x for name, x in errors.items() if not _SHARE_OF_ERROR * x < noise.get(name, 0)}
        if errors:
            raise MismatchError(next(iter(errors)))
        return compiled, actual

    def _compile(self, graph: fx.GraphModule, compiler: Compiler) -> Callable[..., Any]:
        with self._unnoticed():
            return compiler(graph, list(self._inputs))

    def _run(self, function: Callable[..., Any], variation: int = 0) -> Run:
        """Run forward and backward. A `variation` has other random numbers, and weights that are rounded otherwise."""
        with self._unnoticed():
            if variation:
                torch.default_generator.manual_seed(variation)
                bridge.hpu().random.manual_seed(variation)
            inputs = [x.data if isinstance(x, Tensor) else x for x in self._inputs]
            leaves = {}
            for place, x in enumerate(self._inputs):
                is_trained = isinstance(x, Tensor) and x.requires_grad
                if variation and (is_trained or isinstance(x, nn.Parameter)) and x.is_floating_point():
                    inputs[place] = _nudged(x.data, _LAST_PLACES[self._is_short], variation)
                if is_trained:
                    leaves[place] = inputs[place].requires_grad_()
            for place, leaf in leaves.items():
                inputs[place] = _Alias.apply(leaf) if torch.is_grad_enabled() else leaf
            sources = {inputs[place].grad_fn: place for place in leaves if inputs[place].grad_fn is not None}
            outputs = list(function(*inputs))
            ends = [*outputs, *(inputs[place] for place in self._originals)]
            samples = list(map(_sample, outputs)), {place: _sample(inputs[place]) for place in self._originals}
            wiring = Wiring(outputs, sources)
            gradients: Sequence[Tensor | None] = ()
            if sources and (ends := [x for x in ends if isinstance(x, Tensor) and x.requires_grad]):
                with torch_internals.without_autocast():
                    weights = list(map(_pattern_like, ends))
                    # A backward pass that is compiled without `retain_graph` would refuse it ever after.
                    gradients = torch.autograd.grad(
                        ends, list(leaves.values()), weights, retain_graph=True, allow_unused=True
                    )
            return Run(*samples, list(map(_sample, gradients)), wiring)

    @contextmanager
    def _unnoticed(self) -> Iterator[None]:
        """Put back the inputs and the random state afterwards, and hide the work from a checkpoint."""
        on_host, on_card = _random_states()
        try:
            with ExitStack() as stack:
                stack.enter_context(torch.set_grad_enabled(torch.is_grad_enabled()))
                if torch_internals.has_saved_tensor_hooks():
                    stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved))
                yield
        finally:
            for place, original in self._originals.items():
                self._inputs[place].data.copy_(original)
            bridge.hpu().synchronize()
            torch.set_rng_state(on_host)
            bridge.hpu().random.set_rng_state(on_card, 0)

    def _errors(self, actual: Run, expected: Run, *, tolerant: bool = True) -> dict[str, float]:
        """Return the errors by the result's name. If `tolerant`, leave out those that always pass."""
        sizes = [_typical(gradient) for gradient in expected.gradients if gradient is not None]
        least = _SHARE_OF_LARGEST * max(sizes, default=0.0)
        groups = (
            ("output", actual.outputs, expected.outputs, _OUTPUT_TOLERANCES, 0.0),
            ("changed input", actual.written.values(), expected.written.values(), _OUTPUT_TOLERANCES, 0.0),
            ("gradient", actual.gradients, expected.gradients, _GRADIENT_TOLERANCES, least),
        )
        return {
            f"its {name} {place}": error
            for name, ours, theirs, tolerances, floor in groups
            for place, pair in enumerate(zip(ours, theirs, strict=True))
            if (error := _error(*pair, floor)) > tolerances[self._is_short] * tolerant
        }


class _Writes(stalls.OperatorWatcher):
    """Reports each tensor before it is overwritten, and notes whether any has fewer than 32 bits."""

    supports_higher_order_operators = True

    def __init__(self, report: Callable[[Tensor, bool], None]) -> None:
        super().__init__(lambda *_: None)
        self._report, self.is_short = report, False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(func, torch_internals.Operator):
            return super().__torch_dispatch__(func, types, args, kwargs)
        return func(*args, **(kwargs or {}))  # one such as `cond`, whose graphs may not write to their inputs

    def run(self, func: Any, args: Any, kwargs: Any) -> Any:
        tensors = [x for x in stalls.flattened(args) if isinstance(x, Tensor)]
        self.is_short |= any(x.is_floating_point() and x.element_size() < 4 for x in tensors)
        is_norm = "batch_norm" in func.name() or "instance_norm" in func.name()  # their schemas hide what they write
        written = (
            [x for x in tensors if x.dim() == 1] if is_norm else torch_internals.written_arguments(func, args, kwargs)
        )
        for target in stalls.flattened(written):
            if isinstance(target, Tensor) and target.layout == torch.strided:
                self._report(target, is_norm)
        return func(*args, **kwargs)


class _Alias(torch.autograd.Function):
    """Gives a leaf's memory as a tensor that may be changed in place, and whose casts autocast does not keep."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return leaf.data

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def _random_states() -> tuple[Tensor, Tensor]:
    bridge.hpu().synchronize()  # an operator may draw its seed after its call has returned
    return torch.get_rng_state(), bridge.hpu().random.get_rng_state(0)


def _nudged(weight: Tensor, share: float, variation: int) -> Tensor:
    return torch.addcmul(weight, weight, _pattern_like(weight, variation), value=share).to(weight.dtype)


def _pattern_like(output: Tensor, variation: int = 0) -> Tensor:
    """Make numbers between -1 and 1. As a gradient, a constant would vanish in a softmax or a normalisation."""
    pattern = (
        torch.arange(1, 1022, device="cpu").add(variation).square().double().sin().to(output.dtype).to(output.device)
    )
    return pattern.repeat(-(-output.numel() // len(pattern)))[: output.numel()].view(output.shape)


def _sample(value: Any) -> Tensor | None:
    if not isinstance(value, Tensor):
        return None
    value = value.detach() if value.layout == torch.strided else value.detach().to_dense()
    if value.numel() > _MOST_COMPARED:
        value = value.flatten()[:: value.numel() // _MOST_COMPARED + 1 | 1]  # an odd step does not stay in one column
    return value.to("cpu", copy=True)


def _numbers(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()).double() if tensor.is_complex() else tensor.double()


def _typical(tensor: Tensor) -> float:
    return float(_numbers(tensor).nan_to_num(0, 0, 0).norm()) / max(1, tensor.numel()) ** 0.5


def _error(actual: Tensor | None, expected: Tensor | None, floor: float) -> float:
    """Return the error as a share of the plain result, where that is finite. A fault of form is an infinite error."""
    if actual is None or expected is None:
        return 0.0 if actual is expected or (actual is not None and not actual.any()) else math.inf
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return math.inf
    if not (expected.is_floating_point() or expected.is_complex()):
        return int((actual != expected).sum()) / max(1, expected.numel())
    is_finite = _numbers(expected).isfinite()
    actual, expected = _numbers(actual)[is_finite], _numbers(expected)[is_finite]
    size = max(float(expected.norm()), floor * len(expected) ** 0.5, torch.finfo().tiny)
    return float((actual - expected).norm().nan_to_num(math.inf, math.inf)) / size


def _without_draws(graph: fx.GraphModule) -> fx.GraphModule:
    """Copy a graph, with dropout turned off and a constant in place of other random numbers."""
    fixed = fx.GraphModule(graph, copy.deepcopy(graph.graph))
    for name, inner in list(fixed.named_children()):
        if isinstance(inner, fx.GraphModule):
            setattr(fixed, name, _without_draws(inner))
    for node in list(fixed.graph.nodes):
        name = node.target if node.op == "call_method" else getattr(node.target, "__name__", "")
        if name in _DRAWS:
            with fixed.graph.inserting_after(node):
                fixed.graph.call_method("fill_", (node, 0.5))
        elif "dropout" in name:
            _zero_argument(node, 1, "p")
        elif name in _ATTENTION_DROPOUT:
            _zero_argument(node, _ATTENTION_DROPOUT[name], "dropout_p")
    fixed.recompile()
    return fixed


def _zero_argument(node: fx.Node, place: int, name: str) -> None:
    if place < len(node.args):
        node.update_arg(place, 0.0)
    else:
        node.update_kwarg(name, 0.0)
