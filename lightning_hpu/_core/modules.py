"""Kinds of module that the core treats apart."""

from torch import nn
from torchmetrics import Metric


def is_lightning_module(module: nn.Module) -> bool:
    """By name, because `lightning` and `pytorch_lightning` each have a class of their own."""
    return any(kind.__name__ == "LightningModule" for kind in type(module).__mro__)


def may_log(module: nn.Module) -> bool:
    """Logging and metrics run in Python, so a module that holds them stays outside every graph."""
    return any(isinstance(part, Metric) or is_lightning_module(part) for part in module.modules())


def is_callable(module: nn.Module) -> bool:
    """False for a container such as `ModuleList`."""
    return type(module).forward is not nn.Module.forward
