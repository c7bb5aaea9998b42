"""Steps stock optimizers with one launch for all parameters.

The card has foreach kernels, but PyTorch does not list it as a device that does, and so loops over the parameters.
"""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.optim import Adafactor, Optimizer
from torch.utils.hooks import RemovableHandle

from lightning_hpu._core import kernels


def suits(optimizer: Optimizer) -> bool:
    """Unless the user has chosen `foreach=False`. Without the fixes, these kernels would compile in every step."""
    return is_allowed(optimizer) and all(map(_is_uniform, optimizer.param_groups))


def is_allowed(optimizer: Optimizer) -> bool:
    """Say whether parameters may be handled together, whatever their kinds."""
    return kernels.are_installed() and all(group.get("foreach") is not False for group in optimizer.param_groups)


def step_with(optimizer: Optimizer, models: Iterable[nn.Module]) -> list[RemovableHandle]:
    """Set `foreach` for the time of each step, so that checkpoints hold the user's own settings."""
    is_stock = type(optimizer).__module__.startswith("torch.optim.")
    # Adafactor is chosen to save memory, and PyTorch too leaves it to the user.
    if not (kernels.are_installed() and is_stock and "foreach" in optimizer.defaults) or type(optimizer) is Adafactor:
        return []
    # In lazy mode a parameter from before the move only stands for the model's, which these kernels cannot follow.
    current = {parameter for model in models for parameter in model.parameters()}
    if not all(parameter in current for group in optimizer.param_groups for parameter in group["params"]):
        return []
    chosen: list[dict[str, Any]] = []

    def restore(*_: Any) -> None:
        while chosen:
            chosen.pop()["foreach"] = None

    def choose(*_: Any) -> None:
        chosen.extend(group for group in optimizer.param_groups if _is_left_open(group) and _is_uniform(group))
        for group in chosen:
            group["foreach"] = True

    return [optimizer.register_step_pre_hook(choose), optimizer.register_step_post_hook(restore)]


def _is_left_open(group: dict[str, Any]) -> bool:
    """PyTorch's own conditions on CUDA."""
    has_tensors = any(isinstance(value, Tensor) for value in (group["lr"], *group.get("betas", ())))
    return group["foreach"] is None and not (group.get("fused") or group.get("differentiable") or has_tensors)


def _is_uniform(group: dict[str, Any]) -> bool:
    """On the card, and not sharded and whole parameters side by side."""
    parameters = group["params"]
    are_whole = {issubclass(kind, nn.Parameter) for kind in set(map(type, parameters))}
    return len(are_whole) == 1 and all(parameter.device.type == "hpu" for parameter in parameters)
