"""Applies `fully_shard` to a model from outside."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric.utilities.exceptions import MisconfigurationException
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor

from lightning_hpu._core import torch_internals
from lightning_hpu._core.cards import CARD
from lightning_hpu._core.modules import is_callable
from lightning_hpu._core.parallel import shards
from lightning_hpu._core.parallel.fsdp import _internals, edits

Policy = set[type[nn.Module]] | list[type[nn.Module]] | ModuleWrapPolicy | Callable[..., bool]


class Root(nn.Module):
    """The outermost unit. It holds the weights outside all blocks, gathered for a whole step, whatever that calls."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        self.units: list[Any] = []  # itself among them
        self._has_backward_graph = False

    def reshard_all(self) -> None:
        for unit in self.units:
            unit.reshard()

    def reshard_after_backward(self, is_wanted: bool) -> None:
        for unit in self.units:
            unit.set_reshard_after_backward(is_wanted, recurse=False)

    def note_backward(self) -> None:
        self._has_backward_graph |= torch.is_grad_enabled()  # that is `create_graph=True`

    @contextmanager
    def last_backward(self) -> Iterator[None]:
        """The graph of an earlier backward pass, as of a gradient penalty, reads weights at times unknown to FSDP."""
        if self._has_backward_graph:
            for unit in self.units:
                unit.unshard()
        self.reshard_after_backward(not self._has_backward_graph)
        try:
            yield
        finally:
            self.reshard_after_backward(False)
        if self._has_backward_graph:
            self.reshard_all()
        self._has_backward_graph = False

    def forward(self, step: Callable[[], Any]) -> Any:
        """The step's inputs stay out of FSDP's sight, which would move to the card what was left on the host."""
        return step()


def shard(module: nn.Module, policy: Policy | None, **options: Any) -> Any:
    """Shard unit by unit, so that the card never holds the whole model. All ranks start from rank 0's numbers."""
    if isinstance(module, FSDPModule):
        raise MisconfigurationException("Call `fully_shard` on parts of the model, not on the whole of it.")
    root: Any = Root(module)
    sharded_by_user = any(isinstance(part, FSDPModule) for part in module.modules())
    units = [] if sharded_by_user else _units(module, policy)
    # FSDP takes no scalars, and batch normalisation needs weights of its statistics' type.
    whole = {
        p
        for part in module.modules()
        for p in _own(part)
        if p.dim() == 0 or isinstance(part, torch_internals.BatchNorm)
    }
    for unit in units:
        _shard_unit(unit, whole, options)
    owners = [part for part in module.modules() if _own(part)]
    _shard_unit(root, whole, options | {"reshard_after_forward": False})

    root.units += [part for part in root.modules() if isinstance(part, FSDPModule)]
    for unit in root.units:
        unit.set_force_sum_reduction_for_comms(True)  # HCCL has no average
    _internals.wait_for_prefetch_on_own_stream(root)
    _internals.before_backward_of_each_unit(root, root.note_backward)
    for parameter in whole:
        _average_whole_parameter(parameter)
    _gather_root_for(owners, root)
    with torch.no_grad():
        root(lambda: None)  # FSDP takes the first unit that runs for the outermost
    root.reshard()
    shards.accept_whole_weights(module)
    return root


def _gather_root_for(owners: list[nn.Module], root: Any) -> None:
    """They may be called between steps, as from a callback, or be frozen within one, as by `toggle_optimizer`."""
    links = edits.link(root)
    own_links = [link for group in _internals.own_groups(root) for link in links[group]]

    @torch.compiler.disable
    def gather(*_: Any) -> None:
        root.unshard()
        for link in own_links:
            link.share_requires_grad()

    for owner in owners:
        owner.register_forward_pre_hook(gather)


def _shard_unit(unit: nn.Module, whole: set[nn.Parameter], options: dict[str, Any]) -> None:
    _put_on_card(unit)
    originals = {parameter for part in unit.modules() for parameter in _own(part)} - whole
    hooks = {name: torch_internals.tensor_hooks(p) for name, p in unit.named_parameters() if p in originals}
    fully_shard(unit, ignored_params=whole, **options)
    for name, its_hooks in hooks.items():
        for attribute, value in its_hooks.items():
            setattr(unit.get_parameter(name), attribute, value)
    for parameter in originals:  # an optimizer that was made earlier would keep them all on the card
        parameter.data = parameter.new_empty(0)


def matching(module: nn.Module, policy: Policy | type[nn.Module]) -> list[nn.Module]:
    """The parts that a policy names, inner ones first."""
    classes = [policy] if isinstance(policy, type) else policy
    names = ModuleWrapPolicy(classes) if isinstance(classes, set | list | tuple) else classes
    found: dict[nn.Module, None] = {}

    def unclaimed_size(part: nn.Module) -> int:
        size = sum(map(unclaimed_size, part.children())) + sum(p.numel() for p in part.parameters(recurse=False))
        if part is not module and is_callable(part) and names(module=part, recurse=False, nonwrapped_numel=size):
            found[part] = None
            return 0
        return size

    unclaimed_size(module)
    if not found:
        raise MisconfigurationException(f"No part of the model matches the policy {policy}. Name its blocks' class.")
    return list(found)


def _units(module: nn.Module, policy: Policy | None) -> list[nn.Module]:
    """A part that shares a weight with another stays in the unit around both."""
    uses = _uses(module)
    candidates = dict.fromkeys(_repeated_blocks(module)) if policy is None else matching(module, policy)
    return [part for part in candidates if all(uses[p] == count for p, count in _uses(part).items())]


def _repeated_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost modules that a list holds several of."""
    kinds = Counter(type(child) for child in module.children())
    for child in module.children():
        # A Sequential calls its layers; those in a ModuleList may be there only for their weights.
        is_block = isinstance(module, nn.Sequential) or (isinstance(module, nn.ModuleList) and any(child.children()))
        if is_block and kinds[type(child)] > 1 and is_callable(child) and _uses(child):
            yield child
        else:
            yield from _repeated_blocks(child)


def _uses(module: nn.Module) -> Counter[Tensor]:
    return Counter(parameter for part in module.modules() for parameter in _own(part))


def _own(module: nn.Module) -> list[nn.Parameter]:
    """The module's parameters that are not sharded yet."""
    return [parameter for parameter in module.parameters(recurse=False) if not isinstance(parameter, DTensor)]


def _put_on_card(unit: nn.Module) -> None:
    for part in unit.modules():
        tensors = list(chain(_own(part), part.buffers(recurse=False)))
        if empty := [tensor for tensor in tensors if tensor.is_meta]:
            _initialise(part, empty)
        for tensor in tensors:
            tensor.data = tensor.data.to(CARD).contiguous()
            dist.broadcast(tensor.data, 0)


def _initialise(module: Any, tensors: list[Tensor]) -> None:
    if not hasattr(module, "reset_parameters"):
        raise MisconfigurationException(
            f"{type(module).__name__} was built on the meta device, but has no `reset_parameters` to fill it."
        )
    for tensor in tensors:
        real = torch.empty_like(tensor, device=CARD)
        is_parameter = isinstance(tensor, nn.Parameter)
        torch.utils.swap_tensors(tensor, nn.Parameter(real, tensor.requires_grad) if is_parameter else real)
    module.reset_parameters()


def _average_whole_parameter(parameter: Tensor) -> None:
    """Also a frozen one, which may be unfrozen later. PyTorch takes the hook only while it is not."""
    if parameter.is_floating_point():
        is_trained = parameter.requires_grad
        parameter.requires_grad_().register_post_accumulate_grad_hook(_average_gradient)
        parameter.requires_grad_(is_trained)


def _average_gradient(parameter: Any) -> None:
    """What earlier batches left is equal on all ranks, so averaging it again does no harm."""
    dist.all_reduce(parameter.grad.div_(dist.get_world_size()))
