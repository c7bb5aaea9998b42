"""Named functions over the private state of a user's modules: PyTorch's, Transformers' and TorchMetrics'."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_sum


def forget_hub_kernels(model: Any) -> None:
    """Stop a Transformers model from looking for hub kernels whenever it changes between training and evaluation.

    The public `use_kernels = False` looks for them once more, and so fails for a model that is on the card.
    """
    del model._use_kernels


def remove_forward_hooks(module: nn.Module, is_unwanted: Callable[[Any], bool]) -> None:
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, hook in hooks.items() if is_unwanted(hook)]:
            del hooks[key]
            module._forward_hooks_always_called.pop(key, None)


def is_yet_to_be_summed(metric: Metric, state: str) -> bool:
    """Whether the metric will add up this state over the ranks."""
    return metric._reductions[state] is dim_zero_sum and not metric._is_synced
