"""Applies `fully_shard` to a model from outside."""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from lightning.fabric.utilities.exceptions import MisconfigurationException
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor

from lightning_hpu._core import patching, torch_internals
from lightning_hpu._core.cards import CARD
from lightning_hpu._core.modules import is_callable
from lightning_hpu._core.parallel import shards
from lightning_hpu._core.parallel.fsdp import _internals, edits, meta_device
from lightning_hpu._core.parallel.fsdp.guard import Shard
from lightning_hpu._core.parallel.fsdp.root import Root

Policy = set[type[nn.Module]] | list[type[nn.Module]] | ModuleWrapPolicy | Callable[..., bool]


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
        meta_device.fill(unit, module)
        _shard_unit(unit, whole, options)
    owners = [part for part in module.modules() if not whole.issuperset(_own(part))]
    meta_device.fill(module, module)
    _shard_unit(root, whole, options | {"reshard_after_forward": False})
    for parameter in whole:
        _average_whole_parameter(parameter)
    return _start(root, owners)


def adopt(module: nn.Module, mesh: DeviceMesh) -> Any:
    """Put an outermost unit without weights around a model that the user's code has split, and guard its shards."""
    own_units = [part for part in module.modules() if isinstance(part, FSDPModule)]
    managed = {each.sharded_param for group in _internals.groups(module) for each in group.fsdp_params}
    others = set(module.parameters()) - managed
    for parameter in others:
        Shard.adopt(parameter)
    if own_units and set(own_units[0].modules()).issuperset(own_units):
        own_units[0].set_reshard_after_forward(False, recurse=False)  # as it would if it were the outermost
    root: Any = Root(module)
    fully_shard(root, mesh=mesh, ignored_params=others)
    return _start(root, [])


def _start(root: Any, owners: list[nn.Module]) -> Any:
    """Fit the units to HCCL and to ordinary training code. `owners` are the layers that the outermost unit gathers."""
    root.units += [part for part in root.modules() if isinstance(part, FSDPModule)]
    for unit in root.units:
        unit.set_force_sum_reduction_for_comms(True)  # HCCL has no average
        unit.__deepcopy__ = _refuse_copy
    _recover_before_use(root)
    _internals.wait_for_prefetch_on_own_stream(root)
    _internals.follow_changed_views(root.units)
    _internals.before_backward_of_each_unit(root, root.note_backward)
    _gather_root_for(owners, root)
    with torch.no_grad():
        root(lambda: None)  # FSDP takes the first unit that runs for the outermost
    root.reshard()
    shards.accept_whole_weights(root.module)
    return root


def _recover_before_use(root: Any) -> None:
    """Have the next pass, and the model's `zero_grad`, first end a backward pass that has failed."""

    def zero_grad(stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        root.recover()
        stock(*args, **kwargs)

    patching.replace(root.module, "zero_grad", zero_grad)
    _internals.before_backward_hooks(root.units, root.enter_backward)
    for unit in root.units:
        unit.register_forward_pre_hook(root.recover, prepend=True)


def _gather_root_for(owners: list[nn.Module], root: Any) -> None:
    """Gather the outermost unit whenever one of its layers is called.

    They may be called between steps, as from a callback, or be frozen within one, as by `toggle_optimizer`.
    """
    links = edits.link(root)
    root.links += chain.from_iterable(links.values())
    own_links = [link for group in _internals.own_groups(root) for link in links[group]]

    @torch.compiler.disable
    def gather(*_: Any) -> None:
        root.recover()
        root.unshard()
        for link in own_links:
            link.share_requires_grad()

    for owner in owners:
        owner.register_forward_pre_hook(gather)


def _refuse_copy(_: Any) -> NoReturn:
    raise MisconfigurationException(
        "A model that FSDP has sharded cannot be copied. Copy it before it is set up, and set the copy up too, or use"
        ' `strategy="hpu_fast_ddp"`.'
    )


def _shard_unit(unit: nn.Module, whole: set[nn.Parameter], options: dict[str, Any]) -> None:
    put_on_card(unit)
    originals = {parameter for part in unit.modules() for parameter in _own(part)} - whole
    hooks = {name: torch_internals.tensor_hooks(p) for name, p in unit.named_parameters() if p in originals}
    fully_shard(unit, ignored_params=whole, **options)
    for name, its_hooks in hooks.items():
        for attribute, value in its_hooks.items():
            setattr(unit.get_parameter(name), attribute, value)
    for parameter in originals:  # an optimizer that was made earlier would keep them all on the card
        parameter.data = parameter.new_empty(0)


def matching(module: nn.Module, policy: Policy | type[nn.Module]) -> list[nn.Module]:
    """List the parts that a policy names, inner ones first, or the whole model if it names nothing else."""
    classes = [policy] if isinstance(policy, type) else policy
    names = ModuleWrapPolicy(classes) if isinstance(classes, set | list | tuple) else classes
    found: dict[nn.Module, None] = {}

    def unclaimed_size(part: nn.Module) -> int:
        size = sum(map(unclaimed_size, part.children())) + sum(p.numel() for p in part.parameters(recurse=False))
        if part is not module and is_callable(part) and names(module=part, recurse=False, nonwrapped_numel=size):
            found[part] = None
            return 0
        return size

    size = unclaimed_size(module)
    if not (found or names(module=module, recurse=False, nonwrapped_numel=size)):
        raise MisconfigurationException(f"No part of the model matches the policy {policy}. Name its blocks' class.")
    return list(found) or [module]


def _units(module: nn.Module, policy: Policy | None) -> list[nn.Module]:
    """Choose the units within the outermost. A part that shares a weight stays in the unit around both users."""
    uses = _uses(module)
    candidates = dict.fromkeys(repeated_blocks(module)) if policy is None else matching(module, policy)
    return [
        part for part in candidates if part is not module and all(uses[p] == count for p, count in _uses(part).items())
    ]


def repeated_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """List the outermost modules that a list holds several of."""
    kinds = Counter(type(child) for child in module.children())
    for child in module.children():
        # A Sequential calls its layers; those in a ModuleList may be there only for their weights.
        is_block = isinstance(module, nn.Sequential) or (isinstance(module, nn.ModuleList) and any(child.children()))
        if is_block and kinds[type(child)] > 1 and is_callable(child) and list(child.parameters()):
            yield child
        else:
            yield from repeated_blocks(child)


def _uses(module: nn.Module) -> Counter[Tensor]:
    return Counter(parameter for part in module.modules() for parameter in _own(part))


def _own(module: nn.Module) -> list[nn.Parameter]:
    """List the module's own parameters that are not sharded yet."""
    return [parameter for parameter in module.parameters(recurse=False) if not isinstance(parameter, DTensor)]


def put_on_card(unit: nn.Module) -> None:
    """Move the tensors that are not sharded to the card, with the values of rank 0."""
    for tensor in chain(unit.parameters(), unit.buffers()):
        if not isinstance(tensor, DTensor):
            tensor.data = tensor.data.to(CARD).contiguous()
            dist.broadcast(tensor.data, 0)


def _average_whole_parameter(parameter: Tensor) -> None:
    """Install a hook that averages the gradient. A frozen parameter, which takes none, is unfrozen for that."""
    if parameter.is_floating_point():
        is_trained = parameter.requires_grad
        parameter.requires_grad_().register_post_accumulate_grad_hook(_average_gradient)
        parameter.requires_grad_(is_trained)


def _average_gradient(parameter: Any) -> None:
    """Average the gradient over the ranks. What earlier batches left in it is equal on all, and so stays."""
    dist.all_reduce(parameter.grad.div_(dist.get_world_size()))
