"""The card's kernel for a mixture of experts, and the check of its first use."""

import itertools
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from lightning.fabric.utilities.rank_zero import rank_zero_info
from torch import Tensor, fx, nn
from torch.nn import functional as F

from lightning_hpu._core import bridge, compile_backend, torch_internals
from lightning_hpu._core.layers import experts_fixed
from lightning_hpu._core.layers.second_derivative import twice_differentiable

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"silu": F.silu, "relu": F.relu, "gelu": F.gelu}

# The error as a share of the result. In float16 the vendor's own test asks only for a cosine of 0.8.
_TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 5e-2}
_TOKENS_COMPARED = 16
_WIDEST_STAND_IN = 256

_obstacles: dict["_Kind", str | None] = {}
_reported: set[str] = set()
_is_only_counted = False


class _Kind(NamedTuple):
    down_shape: tuple[int, ...]
    is_linear_layout: bool
    activation: str
    dtype: torch.dtype
    is_trained: bool


def only_count() -> None:
    """From now on, trust the kernel and take it wherever the run would be compiled. An estimate has no values."""
    global _is_only_counted
    _is_only_counted = True


def runs_graphs(is_compiled: bool) -> bool:
    """Tell whether a run has graphs. Outside them the bridge loops over all experts, with ten launches for each."""
    return is_compiled or (bridge.is_loaded() and bridge.is_lazy())


def is_in_graph(is_compiled: bool) -> bool:
    """Tell whether the present call is part of a graph."""
    return torch.compiler.is_compiling() or runs_graphs(is_compiled and _is_only_counted)


def run(
    tokens: Tensor,
    table: Tensor,
    shares: Tensor,
    gate_up: Tensor,
    down: Tensor,
    is_linear_layout: bool,
    activation: str,
) -> Tensor | None:
    """Return the kernel's result, or None if it is not to be used for such inputs."""
    given = tokens, shares, gate_up, down
    is_traced = torch.compiler.is_compiling()
    if not len(tokens) or (not is_traced and any(map(torch_internals.is_transformed, given))):
        return None
    dtype = torch.get_autocast_dtype("hpu") if torch.is_autocast_enabled("hpu") else down.dtype
    is_trained = torch.is_grad_enabled() and any(x.requires_grad for x in given)
    kind = tuple(down.shape), is_linear_layout, activation, dtype, is_trained
    if not ((is_traced or _check(_Kind(*kind), (table, *given))) and passed_check(*kind)):
        return None
    inputs = [x.to(dtype) for x in given]  # autocast passes the kernel by
    output = _fused(is_linear_layout, activation, table, *inputs)
    return twice_differentiable(output, partial(_plain, is_linear_layout, activation, table), *inputs)


def _fused(
    is_linear_layout: bool,
    activation: str,
    table: Tensor,
    tokens: Tensor,
    shares: Tensor,
    gate_up: Tensor,
    down: Tensor,
) -> Tensor:
    kernel = torch.ops.hpu.mixture_of_experts.fused_weights
    weights = gate_up.unbind(), down.unbind()
    output: Tensor = kernel(tokens, table, shares, *weights, is_linear_layout, activation, 0, len(down) - 1)
    return output


def _plain(
    is_linear_layout: bool,
    activation: str,
    table: Tensor,
    tokens: Tensor,
    shares: Tensor,
    gate_up: Tensor,
    down: Tensor,
) -> Tensor:
    gate, up = (tokens @ (gate_up.mT if is_linear_layout else gate_up)).chunk(2, -1)
    outputs = (ACTIVATIONS[activation](gate) * up) @ (down.mT if is_linear_layout else down)
    return experts_fixed.weighted_sum(outputs, table, shares)


# The check


def check_for_compilation(
    down_shape: Sequence[int], is_linear_layout: bool, activation: str, dtype: torch.dtype
) -> None:
    """Check the kernel on stand-ins for such a layer, with and without autocast. Traced code has no values."""
    for computed, is_trained in itertools.product({dtype: None, torch.bfloat16: None}, (False, True)):
        _check(_Kind(tuple(down_shape), is_linear_layout, activation, computed, is_trained), None)


def passed_check(*fields: Any) -> bool:
    """Tell whether the kernel is right for this kind of call, and say once why not. Dynamo keeps the answer."""
    kind = _Kind(*fields)
    obstacle = _obstacles.get(kind, "the kernel could not be checked before they were compiled")
    if obstacle is not None and obstacle not in _reported:
        _reported.add(obstacle)
        say = rank_zero_info if _known_obstacle(kind) else partial(warnings.warn, stacklevel=1)
        say(f"In {'training' if kind.is_trained else 'inference'}, some experts take fixed shapes, because {obstacle}.")
    return obstacle is None


def _check(kind: _Kind, inputs: tuple[Tensor, ...] | None) -> bool:
    """Look for an obstacle, once for each kind. Return whether there is a verdict, which needs finite inputs."""
    if kind in _obstacles:
        return True
    obstacle = _known_obstacle(kind)
    if obstacle is None and not _is_only_counted:
        try:
            if bridge.is_capturing() or (error := _largest_error(kind, inputs)) is None:
                return False
            obstacle = None if error <= _TOLERANCES[kind.dtype] else f"the kernel is off by {error:.2%}"
        except Exception as failure:
            obstacle = f"the kernel failed with {type(failure).__name__}: {str(failure)[:300]}"
    _obstacles[kind] = obstacle
    return True


def _known_obstacle(kind: _Kind) -> str | None:
    if not hasattr(torch.ops.hpu, "mixture_of_experts"):
        return "this Gaudi software has no kernel for them"
    if kind.is_trained and not hasattr(torch.ops.hpu, "mixture_of_experts_recomp_bwd"):
        return "the kernel has no backward pass in this Gaudi software"
    if kind.dtype not in _TOLERANCES:
        return f"they compute in {kind.dtype}"
    if kind.activation == "gelu" and kind.dtype == torch.float32:
        return "the kernel does not say which form of GELU it computes, and float32 would show the difference"
    return None


def _largest_error(kind: _Kind, inputs: tuple[Tensor, ...] | None) -> float | None:
    """Return the largest error as a share of the result, or None if the plain path's result is not finite."""
    has_threads = torch.autograd.is_multithreading_enabled()
    fused = partial(_compiled if inputs is None else _fused, kind.is_linear_layout, kind.activation)
    with (
        torch_internals.without_dispatch_modes(),  # they would take this for a wait in every step
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),  # as a checkpoint has others
        torch.autocast("hpu", enabled=False),
        torch.inference_mode(False),
        torch.autograd.set_multithreading_enabled(has_threads),  # which leaving inference mode turns on
        torch.set_grad_enabled(kind.is_trained),
    ):
        errors, sizes = _errors_and_sizes(kind, fused, *(inputs or _stand_ins(kind))).cpu()
    if not sizes.isfinite().all():
        return None
    return float((errors / sizes.clamp(min=torch.finfo().tiny)).max())


def _compiled(is_linear_layout: bool, activation: str, *inputs: Tensor) -> Tensor:
    """Run the kernel in a graph of the bridge's compiler. Outside one, eager mode would run its loop instead."""
    graph = fx.Graph()
    places = [graph.placeholder(f"input_{place}") for place in range(len(inputs))]
    graph.output((graph.call_function(_fused, (is_linear_layout, activation, *places)),))
    run_graph = compile_backend.compile_around_faults(fx.GraphModule(nn.Module(), graph), list(inputs))
    output: Tensor = run_graph(*inputs)[0]
    return output


def _errors_and_sizes(kind: _Kind, fused: Callable[..., Tensor], table: Tensor, *given: Tensor) -> Tensor:
    """Compare a few tokens' outputs and, in training, the gradients of the tokens, the shares and the experts."""
    inputs = tokens, shares, *weights = [x.detach().to(kind.dtype).requires_grad_(kind.is_trained) for x in given]
    rows, settings = slice(None, None, -(-len(tokens) // _TOKENS_COMPARED)), (kind.is_linear_layout, kind.activation)
    outputs = (
        fused(table, *inputs)[rows],
        _plain(*settings, table[rows], tokens[rows], shares[rows], *weights),
    )
    pairs: list[Any] = [outputs]
    if kind.is_trained:
        seed = torch.arange(outputs[0].numel(), device=tokens.device).sin().view(outputs[0].shape).to(kind.dtype)
        pairs += zip(*(torch.autograd.grad(output, inputs, seed) for output in outputs), strict=True)
    norm = partial(torch.linalg.vector_norm, dtype=torch.float32)
    norms = [norm(x.detach()) for actual, expected in pairs for x in (actual - expected, expected)]
    return torch.stack(norms).view(-1, 2).T


def _stand_ins(kind: _Kind) -> list[Tensor]:
    """Make a table, tokens, shares and weights of this kind, but narrow, so that they take little memory."""
    generator = torch.Generator().manual_seed(0)
    draw = partial(torch.randn, generator=generator, device="cpu", dtype=torch.float32)
    experts, *widths = kind.down_shape
    width, inner = (min(size, _WIDEST_STAND_IN) for size in widths[:: 1 if kind.is_linear_layout else -1])
    shares, table = draw(_TOKENS_COMPARED, experts).softmax(1).topk(min(2, experts))
    weights = [draw(experts, rows, columns) / rows**0.5 for rows, columns in ((width, 2 * inner), (inner, width))]
    weights = [x.mT.contiguous() if kind.is_linear_layout else x for x in weights]
    return [x.to("hpu") for x in (table, draw(_TOKENS_COMPARED, width), shares, *weights)]
