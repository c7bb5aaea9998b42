"""`torch.compile` by regions, so that a model's repeated blocks share one compiled graph."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack

import torch
from torch import nn

from lightning_hpu._core import compile_backend, kernels, torch_internals
from lightning_hpu._core.modules import is_callable, may_log

# Regions share Python code, and Dynamo stops compiling after 8 variants of one function.
_VARIANTS_PER_FUNCTION = 256


class CompiledRegions:
    """Compiles the model's parts in place: state-dict keys stay plain, and copies of the model are not compiled."""

    _last_settings = kernels.Settings()

    def __init__(self, model: nn.Module) -> None:
        compile_backend.set_bridge_defaults()
        if kernels.settings != CompiledRegions._last_settings:
            CompiledRegions._last_settings = kernels.settings
            torch.compiler.reset()  # Dynamo cannot know that its graphs hold other kernels
        self._regions: list[nn.Module] = []
        self._patches = ExitStack()
        self._patches.enter_context(torch_internals.allow_recompilations(_VARIANTS_PER_FUNCTION))
        self._patches.enter_context(torch_internals.compile_backward_without_autocast())
        self._patches.enter_context(torch_internals.guard_on_module_hooks())
        self.add_model(model)

    def add_model(self, model: nn.Module) -> None:
        for region in _regions(nn.ModuleList([model])):
            self.add(region)

    def add(self, region: nn.Module) -> None:
        if not torch_internals.is_routed(region):
            torch_internals.route_calls(region, _compile(region))
            self._regions.append(region)

    def remove(self) -> None:
        self._patches.close()
        for region in self._regions:
            torch_internals.route_calls(region, None)


def _compile(region: nn.Module) -> Callable[..., object]:
    # Dynamo does not start tracing inside torch.nn, so a bare `nn.Linear` needs a frame of ours around it.
    def call(*args: object, **kwargs: object) -> object:
        return torch_internals.call_unrouted(region, *args, **kwargs)

    return torch.compile(call, backend=compile_backend.compile_around_faults, dynamic=False)


def _regions(module: nn.Module) -> Iterator[nn.Module]:
    """Each repeated block, and the largest parts around them that hold none."""
    for child in module.children():
        if next(child.parameters(), None) is None:
            continue
        can_compile = is_callable(child) and not may_log(child)
        if can_compile and (_is_stack(module) or not any(map(_is_stack, child.modules()))):
            yield child
        else:
            yield from _regions(child)


def _is_stack(module: nn.Module) -> bool:
    """Whether this is a list of two or more blocks of one class."""
    if not isinstance(module, nn.ModuleList | nn.Sequential):
        return False
    kinds = [type(block) for block in module if next(block.children(), None) is not None]
    return len(set(kinds)) < len(kinds)
