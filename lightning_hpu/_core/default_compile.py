"""Serves `torch.compile` where no backend is named. Its default, Inductor, cannot compile for a card."""

import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, fx

from lightning_hpu._core import bridge, compile_backend, compile_internals, torch_internals
from lightning_hpu._core.import_hooks import after_import


def install() -> None:
    """Call this once the bridge has loaded."""
    # Older versions of torch have no default to set.
    if hasattr(torch.compiler, "set_default_backend") and torch.compiler.get_default_backend() == "inductor":
        torch.compiler.set_default_backend(compile_for_device)
    after_import(compile_internals.INDUCTOR_CONFIG, lambda: compile_internals.skip_in_inductor(_refuses_inductor))
    # In lazy mode Dynamo stops at each of the bridge's parameters, so a backend may never be called.
    after_import(compile_internals.DYNAMO, lambda: compile_internals.before_tracing(_warn_in_lazy_mode))


def is_for_the_card() -> bool:
    """Whether a call of `torch.compile` that names no backend would now compile for the card."""
    is_ours = (
        hasattr(torch.compiler, "get_default_backend") and torch.compiler.get_default_backend() is compile_for_device
    )
    return is_ours and not bridge.is_lazy()


def compile_for_device(
    graph: fx.GraphModule, inputs: list[Any], mode: str | None = None, options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """Give the card's graphs to its compiler, and all others to Inductor, whose settings `mode` and `options` are."""
    if not _uses_card(graph.graph):
        return compile_internals.compile_with_inductor(graph, inputs, mode, options)
    return graph.forward if bridge.is_lazy() else compile_backend.compile_around_faults(graph, inputs)


def _refuses_inductor(graph: fx.Graph) -> bool:
    """Tell whether a graph that has reached Inductor is the card's, and if so, give the remedy."""
    if not _uses_card(graph):
        return False
    if not bridge.is_lazy():
        _warn_once(
            "`torch.compile` has chosen Inductor, which cannot compile for a card, so this code runs uncompiled. Use"
            ' `GaudiConfig(torch_compile=True)` in its place, or pass `backend="hpu_backend", dynamic=False`.'
            + " Or name no backend, and import lightning_hpu before the call."
            * is_for_the_card()
        )
    return True


def _uses_card(graph: fx.Graph) -> bool:
    values = torch_internals.tree_leaves([node.meta.get("example_value") for node in graph.nodes])
    return any(isinstance(value, Tensor) and value.device.type == "hpu" for value in values)


def _warn_in_lazy_mode() -> None:
    if bridge.is_lazy():
        _warn_once(
            "In lazy mode the bridge gathers graphs by itself, so `torch.compile` has no effect on the card."
            f" To compile, start with {bridge.MODE}=0 or `lightning-hpu run --eager`."
        )


@cache  # Dynamo resets the filters of `warnings`, which would then repeat this for every graph
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)
