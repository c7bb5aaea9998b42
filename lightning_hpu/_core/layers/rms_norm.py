"""Sends RMSNorm layers to the card's kernel. A layer is recognised by what it computes on the CPU."""

import inspect
import itertools
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from lightning.fabric.utilities.rank_zero import rank_zero_info, rank_zero_warn
from torch import Tensor, nn

from lightning_hpu._core import bridge, torch_internals
from lightning_hpu._core.layers.second_derivative import twice_differentiable
from lightning_hpu._core.layers.settings import Settings, record_reads, settings_of
from lightning_hpu._core.parallel.zero._internals import whole_shape
from lightning_hpu._core.patching import with_forward

_TYPES = torch.float32, torch.bfloat16, torch.float16
_LIBRARIES = "torch", "transformers", "diffusers"  # other code may read a global variable, which no probe shows
_TINY = 1e-12  # beside epsilon, its square is nothing


class _Formula(NamedTuple):
    """`x * (offset + weight) / sqrt(mean(x^2) + epsilon)`"""

    weight: str | None
    offset: float
    epsilon: float
    result_types: dict[tuple[torch.dtype, torch.dtype], torch.dtype]  # by those of the input and the weight
    settings: Settings  # under which the layer computes this


@contextmanager
def converted(model: nn.Module, *, required: bool = True) -> Iterator[None]:
    """Meanwhile the model's RMSNorm layers call the kernel.

    Unless that is `required`, only those of well-known libraries do, and a model without any gets no warning.
    """
    forwards: dict[nn.Module, Callable[..., Any]] = {}
    left: Counter[str] = Counter()
    for layer in model.modules():
        if formula := _recognise(layer, any_code=required):
            forwards[layer] = partial(_forward, layer, formula)
        elif "rms" in type(layer).__name__.lower() and not any(layer.children()):
            left[type(layer).__name__] += 1
    others = ", ".join(f"{count} {kind}" for kind, count in left.items())
    message = f"Fused RMSNorm: converted {len(forwards)} layers." + f" These run their own code: {others}." * bool(left)
    if required and (left or not forwards):
        rank_zero_warn(message)
    elif forwards:
        rank_zero_info(message)
    if forwards:
        torch.compiler.allow_in_graph(_fused)  # traced by Dynamo, it would lose its second derivative
    with with_forward(forwards):
        yield


def _forward(layer: nn.Module, formula: _Formula, *args: Tensor, **kwargs: Tensor) -> Tensor:
    if not formula.settings.hold_for(layer):
        own: Tensor = type(layer).forward(layer, *args, **kwargs)
        return own
    (x,) = (*args, *kwargs.values())
    weight = getattr(layer, formula.weight) if formula.weight else x.new_ones(x.shape[-1])
    is_transformed = not torch.compiler.is_compiling() and any(map(torch_internals.is_transformed, (x, weight)))
    if x.device.type != "hpu" or (x.dtype, weight.dtype) not in formula.result_types or is_transformed:
        return type(layer).forward(layer, x)  # a copy of the model on the host, float64, or `torch.func`
    # With two dtypes the bridge describes the backward pass wrongly to its compiler. It tests ranks 3 to 5.
    dtype = torch.promote_types(x.dtype, weight.dtype)
    gamma = (weight.float() + formula.offset if formula.offset else weight).to(dtype)
    rows = (x if 3 <= x.dim() <= 5 else x.reshape(1, -1, x.shape[-1])).to(dtype)
    output = _fused(rows, gamma, formula.epsilon).to(formula.result_types[x.dtype, weight.dtype])
    return output if rows.dim() == x.dim() else output.reshape(x.shape)


def _fused(x: Tensor, gamma: Tensor, epsilon: float) -> Tensor:
    output: Tensor = bridge.fused_rms_norm().apply(x, gamma, epsilon)
    return output if torch_internals.is_traced(x) else twice_differentiable(output, partial(_plain, epsilon), x, gamma)


def _plain(epsilon: float, x: Tensor, gamma: Tensor) -> Tensor:
    return (x * (x.float().square().mean(-1, keepdim=True) + epsilon).rsqrt() * gamma).to(x.dtype)


def _recognise(layer: nn.Module, *, any_code: bool) -> _Formula | None:
    weights = dict(layer.named_parameters(recurse=False))
    if any(map(nn.parameter.is_lazy, weights.values())) or not (any_code or _is_well_known(layer.forward)):
        return None
    shapes: list[Any] = [whole_shape(weight) for weight in weights.values()]
    if not weights and "norm" in type(layer).__name__.lower():  # a probe must not run just any module
        shapes = [getattr(layer, "normalized_shape", [8])]
    is_plain = not any(layer.children()) and "forward" not in vars(layer)
    if not is_plain or list(map(len, shapes)) != [1] or len(inspect.signature(layer.forward).parameters) != 1:
        return None
    with torch.no_grad(), torch.device("cpu"), warnings.catch_warnings(), suppress(Exception):  # for a wrong guess
        warnings.simplefilter("ignore")
        formula = _probe(layer, next(iter(weights), None), shapes[0][0])
        if formula and (any_code or all(_is_well_known(method) for _, method in formula.settings.methods)):
            return formula
    return None


def _is_well_known(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).partition(".")[0] in _LIBRARIES


def _probe(layer: nn.Module, name: str | None, width: int) -> _Formula | None:
    read: set[str] = set()

    def run(x: Tensor, weight: Tensor) -> Tensor:
        stand_in = torch_internals.with_parameters(layer, {name: weight} if name else {})
        record_reads(stand_in, read)
        output: Tensor = type(layer).forward(stand_in, x)
        return output

    ones = torch.ones(1, 1, width, dtype=torch.float32)
    offset = float(run(ones, ones[0, 0] * 0).round().mean()) if name else 0.0
    gain = float(run(ones * _TINY, ones[0, 0] - offset).mean()) / _TINY
    epsilon = float(f"{gain**-2:.5g}")

    generator = torch.Generator().manual_seed(0)
    weight = torch.rand(width, generator=generator, dtype=torch.float32) + 0.5 if name else ones[0, 0]
    sizes = torch.tensor([epsilon**0.5, 1, 30]).view(3, 1)
    x = (torch.randn(2, 3, width, generator=generator, dtype=torch.float32) + 1) * sizes
    for dtype, tolerance in ((torch.float32, 1e-4), (torch.bfloat16, 0.03)):
        expected = x * (offset + weight) * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt()
        actual = run(x.to(dtype), weight.to(dtype))
        if actual.shape != x.shape or not torch.allclose(actual.float(), expected, tolerance, 1e-6):
            return None
    pairs = itertools.product(_TYPES, repeat=2)
    result_types = {(a, b): run(x.to(a), weight.to(b)).dtype for a, b in pairs}
    settings = settings_of(layer, read - {name})
    return settings and _Formula(name, offset, epsilon, result_types, settings)
