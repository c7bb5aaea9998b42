"""Runs Transformers' mixtures of experts in the card's kernel, or else in fixed shapes.

Transformers sends each expert its own tokens, so a card would wait and compile in every layer of every step.
"""

import copy
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from lightning.fabric.utilities.rank_zero import rank_zero_info, rank_zero_warn
from torch import Tensor, nn

from lightning_hpu._core import library_internals
from lightning_hpu._core.import_hooks import after_import
from lightning_hpu._core.layers import experts_fixed, experts_kernel
from lightning_hpu._core.parallel.zero._internals import whole_shape

IMPLEMENTATION = "lightning_hpu"

_INTERFACE = "transformers.integrations.moe"


@dataclass(frozen=True)
class _Plan:
    """How a layer reaches the kernel. The layer's config holds it as `hpu_plan`."""

    activation: str
    is_compiled: bool


@contextmanager
def converted(model: nn.Module, *, required: bool = True, is_compiled: bool = False) -> Iterator[None]:
    """Meanwhile each layer of experts has a config of its own, so the model's config never names this file."""
    configs: dict[Any, Any] = {layer: layer.config for layer in model.modules() if _takes_implementations(layer)}
    paths: Counter[str] = Counter()
    for layer, config in configs.items():
        activation = _activation(layer)
        if activation and is_compiled:
            down = layer.down_proj
            experts_kernel.check_for_compilation(whole_shape(down), not layer.is_transposed, activation, down.dtype)
        layer.config = copy.copy(config)
        layer.config.hpu_plan = _Plan(activation, is_compiled) if activation else None
        library_internals.use_experts(layer.config, IMPLEMENTATION)
        paths["" if activation else type(layer).__name__] += 1
    _announce(model, paths, required=required, is_compiled=is_compiled)
    try:
        yield
    finally:
        for layer, config in configs.items():
            layer.config = config


def _announce(model: nn.Module, paths: Counter[str], *, required: bool, is_compiled: bool) -> None:
    others = {type(part).__name__ for part in model.modules() if not _takes_implementations(part)}
    if required and (left := sorted(name for name in others if name.endswith("Experts"))):
        rank_zero_warn(f"Fused experts: {', '.join(left)} run as they are, since they take no other implementation.")
    if not paths:
        return
    message = f"Fused experts: converted {paths.total()} layers."
    if unsuited := [f"{count} {kind}" for kind, count in paths.items() if kind]:
        message += f" These take fixed shapes, since the kernel computes something else: {', '.join(unsuited)}."
    if paths[""] and not experts_kernel.runs_graphs(is_compiled):
        message += " In plain eager mode all take fixed shapes. The kernel needs `torch_compile` or lazy mode."
    rank_zero_info(message)


def _takes_implementations(layer: Any) -> bool:
    """Tell whether this is a layer behind `ExpertsInterface`. Quantised ones have an interface of their own."""
    if not {"is_transposed", "config"} <= vars(layer).keys():
        return False
    weight = getattr(layer, "down_proj", None)
    return isinstance(weight, Tensor) and weight.is_floating_point() and weight.element_size() > 1


def _activation(layer: Any) -> str | None:
    """Return the kernel's name for what the layer computes, found on the CPU, or None if the kernel cannot do that."""
    has_extras = layer.has_bias or getattr(layer, "has_post_expert_norm", False)
    if has_extras or not hasattr(layer, "gate_up_proj") or any(map(_has_parameters, layer.children())):
        return None
    width = whole_shape(layer.gate_up_proj)[2 if layer.is_transposed else 1]
    with torch.no_grad(), torch.device("cpu"), suppress(RuntimeError):  # a gate may hold tensors on the card
        sizes = torch.logspace(-1, 6, 15, dtype=torch.float32)[:, None]  # large enough to meet any clamp
        inner = torch.randn(15, width, generator=torch.Generator().manual_seed(0), dtype=torch.float32) * sizes
        actual, (gate, up) = library_internals.apply_gate(layer, inner.clone()), inner.chunk(2, -1)
        for name, function in experts_kernel.ACTIVATIONS.items():
            slack = 1e-3 if name == "gelu" else 1e-6  # for its tanh form
            if ((actual - function(gate) * up).abs() <= slack * up.abs() * gate.abs().clamp(min=1)).all():
                return name
    return None


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _forward(layer: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    if top_k_weights.shape != top_k_index.shape:  # some routers of Transformers 5.0 give a weight for every expert
        top_k_weights = top_k_weights.gather(1, top_k_index)
    plan, output = getattr(layer.config, "hpu_plan", None), None
    if plan is not None and hidden_states.device.type == "hpu" and experts_kernel.is_in_graph(plan.is_compiled):
        tensors = hidden_states, top_k_index, top_k_weights, layer.gate_up_proj, layer.down_proj
        output = experts_kernel.run(*tensors, not layer.is_transposed, plan.activation)
    if output is None:
        output = experts_fixed.forward(layer, hidden_states, top_k_index, top_k_weights)
    return output.to(hidden_states.dtype)


def _register() -> None:
    sys.modules[_INTERFACE].ExpertsInterface.register(IMPLEMENTATION, _forward)
    torch.compiler.assume_constant_result(experts_kernel.passed_check)  # only now, since it imports Dynamo


after_import(_INTERFACE, _register)
