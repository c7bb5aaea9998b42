"""Compiles a formula for the card, and uses it only once it has given the plain loop's result."""

import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from lightning.fabric.utilities.rank_zero import rank_zero_info
from torch import Tensor, fx, nn

from lightning_hpu._core import bridge, compile_backend, kernels, torch_internals
from lightning_hpu._core.cards import CARD
from lightning_hpu._core.update import _internals

Graph = Callable[..., Any]
Trial = Callable[[Graph], Iterable[tuple[Tensor, Tensor, Tensor]]]
"""Runs the graph on copies. For each result it gives the graph's, the plain loop's, and the value before."""

_COMPILED_AT_ONCE = 16  # after so many graphs, each further one waits twice as long as the last

_compiled: dict[Hashable, Graph] = {}  # for the whole process, so that a second run traces nothing


def are_wanted() -> bool:
    """Lazy mode gathers PyTorch's own update into a graph, and the bare card gets no help."""
    return kernels.are_installed() and not bridge.is_lazy()


class Graphs:
    """The graphs of one piece of work. `work` names it in messages."""

    def __init__(self, work: str, compiled_at_once: int = 0) -> None:
        self._work, self._compiled_at_once = work, max(compiled_at_once, _COMPILED_AT_ONCE)
        self._checked: set[Hashable] = set()
        self._has_failed = self._has_waited = False
        self._compilations = self._refusals = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Graphs, (self._work, self._compiled_at_once)  # compiled graphs do not pickle

    def find(self, formula: Graph, plan: Hashable, inputs: Sequence[Tensor], trial: Trial) -> Graph | None:
        """Return `formula(plan, *inputs)` compiled for such inputs, or None if the plain loop must do the work."""
        key = formula, plan, *((x.shape, x.stride(), x.dtype) for x in inputs)
        if key in self._checked:
            return _compiled[key]
        if self._has_failed or (key not in _compiled and not self._may_compile()):
            return None
        try:
            if key not in _compiled:
                _compiled[key] = _compile(formula, plan, inputs)
                self._compilations += 1
            if not _is_proved(trial(_compiled[key])):
                return None
        except Exception as error:
            self._has_failed = True
            self._checked.clear()
            warnings.warn(
                f"{self._work} runs as PyTorch's loop over the parameters, which is slower on a card, because its"
                f" compiled graph failed: {type(error).__name__}: {compile_backend.summary(error)}",
                stacklevel=1,
            )
            return None
        self._checked.add(key)
        return _compiled[key]

    def _may_compile(self) -> bool:
        """Bound the time that is spent on graphs which may not be needed again."""
        excess = self._compilations - self._compiled_at_once
        if excess < 0 or self._refusals >= 2**excess:
            self._refusals = 0
            return True
        if not self._has_waited:
            self._has_waited = True
            rank_zero_info(
                f"{self._work} keeps meeting new sets of gradients. Each runs as a loop until it is compiled."
            )
        self._refusals += 1
        return False


@contextmanager
def as_kernel() -> Iterator[None]:
    """Hide the work within from autograd, from autocast, and from modes, which cannot look into a card's graph."""
    with (
        _internals.without_function_modes(),
        torch_internals.without_dispatch_modes(),
        torch_internals.without_autocast(),
        torch.no_grad(),
    ):
        yield


def upload(numbers: float | Sequence[float]) -> Tensor:
    """Put numbers on the card without waiting. As Python numbers they would be compiled into the graph."""
    return torch.tensor(numbers, dtype=torch.float32, device="cpu").to(CARD, non_blocking=True)


def is_plain(tensor: Tensor) -> bool:
    """Whether a graph can take it: dense, on the card, and of no class with rules of its own."""
    return type(tensor) in (Tensor, nn.Parameter) and tensor.device.type == "hpu" and tensor.layout == torch.strided


def _compile(formula: Graph, plan: Hashable, inputs: Sequence[Tensor]) -> Graph:
    """Hand the formula straight to the backend. Dynamo would only add its own tracing, and guards to every step."""

    def planned(*tensors: Tensor) -> Any:
        return formula(plan, *tensors)

    graph = fx.Graph()
    graph.output(graph.call_function(planned, tuple(graph.placeholder(f"x{i}") for i in range(len(inputs)))))
    compile_backend.set_bridge_defaults()
    backend = torch_internals.compile_backend("hpu_backend")
    # By default the backend runs an operator that it lacks between two graphs, and says nothing.
    options = {"use_eager_fallback": False}
    compiled: Graph = backend(fx.GraphModule(nn.Module(), graph), [x.detach() for x in inputs], options=options)
    return compiled


def _is_proved(results: Iterable[tuple[Tensor, Tensor, Tensor]]) -> bool:
    """Raise if the graph is wrong. Values that are not finite prove nothing. The host waits once."""
    rows = []
    for actual, expected, before in results:
        tolerance = max(1e-4, 4 * torch.finfo(expected.dtype).eps)
        error, size, size_before = (torch.linalg.vector_norm(x.float()) for x in (actual - expected, expected, before))
        rows.append(torch.stack([error, tolerance * (size + size_before)]))
    errors, limits = torch.stack(rows).cpu().unbind(1)
    if (limits.isfinite() & ~(errors <= limits)).any():
        raise ArithmeticError("its first result differs from the loop's.")
    return bool(limits.isfinite().all())
