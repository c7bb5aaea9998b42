"""Chooses the regions: each repeated block, so that they share a graph, and the largest parts that hold none."""

import inspect
from collections.abc import Hashable, Iterator

from torch import nn

from lightning_hpu._core.modules import is_callable, may_log


def candidates(module: nn.Module, name: str = "", *, is_block: bool = False) -> Iterator[tuple[str, nn.Module, bool]]:
    """List the callable modules that have weights, each with its name and whether it may be compiled as a whole."""
    if next(module.parameters(), None) is None:
        return
    if is_callable(module):
        yield name, module, (is_block or not any(map(_is_stack, module.modules()))) and not _logs(module)
    for key, child in module.named_children():
        yield from candidates(child, f"{name}.{key}".lstrip("."), is_block=_is_stack(module))


def kind_of(module: nn.Module) -> Hashable:
    """Return what repeated blocks have in common."""
    weights = (None if nn.parameter.is_lazy(weight) else weight.shape for weight in module.parameters())
    return *map(type, module.modules()), *weights


def _is_stack(module: nn.Module) -> bool:
    """Whether this is a list of two or more blocks of one class."""
    if not isinstance(module, nn.ModuleList | nn.Sequential):
        return False
    kinds = [type(block) for block in module if next(block.children(), None) is not None]
    return len(set(kinds)) < len(kinds)


def _logs(module: nn.Module) -> bool:
    """Whether `forward` may log or update a metric. A LightningModule usually does so only in its steps."""
    if not may_log(module):
        return False
    forward = inspect.unwrap(inspect.getattr_static(type(module), "forward"))
    if not hasattr(module, "training_step") or not inspect.isfunction(forward):
        return True
    loggers = {"log", "log_dict", *(name for name, child in module.named_children() if may_log(child))}
    return not loggers.isdisjoint(forward.__code__.co_names)
