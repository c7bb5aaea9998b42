"""Named functions over the private state of a user's modules: PyTorch's, Transformers' and TorchMetrics'."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_sum


def forget_hub_kernels(model: Any) -> None:
    """Stop a Transformers model from looking for hub kernels whenever it changes between training and evaluation.

    The public `use_kernels = False` looks for them once more, and so fails for a model that is on the card.
    """
    del model._use_kernels


def use_experts(config: Any, name: str) -> None:
    """Choose the implementation of experts for this config alone. The public setter also changes those within it."""
    config._experts_implementation_internal = name
    assert config._experts_implementation == name


def apply_gate(experts: Any, gate_and_up: Tensor) -> Tensor:
    """Apply the activation that lies between the two projections of Transformers' experts."""
    activated: Tensor = experts._apply_gate(gate_and_up)
    return activated


def normalise_experts(experts: Any, outputs: Tensor, expert_of_each_row: Tensor) -> Tensor:
    normalised: Tensor = experts._apply_post_expert_norm(outputs, expert_of_each_row)
    return normalised


def remove_forward_hooks(module: nn.Module, is_unwanted: Callable[[Any], bool]) -> None:
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, hook in hooks.items() if is_unwanted(hook)]:
            del hooks[key]
            module._forward_hooks_always_called.pop(key, None)


def is_yet_to_be_summed(metric: Metric, state: str) -> bool:
    """Whether the metric will add up this state over the ranks."""
    return metric._reductions[state] is dim_zero_sum and not metric._is_synced
