"""Gives values to a model that was built on the meta device, one unit at a time.

The model's initialisers run in the order of its constructors, so that a parent has the last word on its children. They
work on stand-ins, and those for other units lie on the meta device. So the card holds one unit, and a tensor that has
values keeps them.
"""

import math
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from lightning.fabric.utilities.exceptions import MisconfigurationException
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_hpu._core import torch_internals
from lightning_hpu._core.cards import CARD
from lightning_hpu._core.parallel import shards
from lightning_hpu._core.parallel.fsdp import _internals

_REMEDY = "or build the model without the meta device and without `empty_init=True`"


class _Slot(NamedTuple):
    """A place where a module keeps a parameter or a buffer. A tied weight has several."""

    owner: nn.Module
    table: dict[str, Any]
    key: str
    tensor: Tensor


class _Initialiser(NamedTuple):
    """A function that fills the tensors of a module, and perhaps those of its parts."""

    module: nn.Module
    run: Callable[[], Any]


def transformers_in(module: nn.Module) -> list[Any]:
    """List the Transformers models among a module and its parts."""
    return list(filter(_is_transformers_model, module.modules()))


def tie_weights(module: Any) -> None:
    """Tie the weights that a Transformers model declares as tied. Version 5.0 leaves that out on the meta device."""
    for model in transformers_in(module):
        weights = model.named_parameters(remove_duplicate=False)
        empty = {name: weight for name, weight in weights if weight.is_meta and not isinstance(weight, DTensor)}
        for target, source in model.get_expanded_tied_weights_keys().items() if empty else ():
            if target in empty and source in empty and empty[target].shape == empty[source].shape:
                owner, _, key = target.rpartition(".")
                setattr(model.get_submodule(owner), key, empty[source])


@torch.no_grad()
def fill(unit: nn.Module, model: nn.Module) -> None:
    """Move the unit's tensors from the meta device to the card, with their initial values, or refuse the model."""
    empty = {slot.tensor for slot in _slots(unit) if slot.tensor.is_meta}
    if not empty:
        return
    random_state = _internals.random_state()
    values = _initial_values(model, empty, is_blank=True)
    suspects = {tensor: blank for tensor in empty if (blank := _blank(values[tensor])).any()}
    if suspects:  # an initialiser may have meant these values, and then gives them again from another start
        values.clear()
        _internals.set_random_state(random_state)
        values = _initial_values(model, empty, is_blank=False)
        _refuse_unfilled(model, {t for t, blank in suspects.items() if (blank & ~_blank(values[t])).any()})
    for tensor, real in values.items():  # in the model's order, which is the same on all ranks
        if isinstance(tensor, DTensor):  # the user's code has split it already
            dist.broadcast(real, 0)
            real = shards.split_like(real, tensor).clone()
        is_parameter = isinstance(tensor, nn.Parameter)
        torch.utils.swap_tensors(tensor, nn.Parameter(real, tensor.requires_grad) if is_parameter else real)


def _initial_values(model: nn.Module, empty: set[Tensor], is_blank: bool) -> dict[Tensor, Tensor]:
    """Run the initialisers that can reach the empty tensors, on stand-ins that start blank, or else as ones."""
    slots, initialisers = list(_slots(model)), list(_initialisers(model))
    owners = {slot.owner for slot in slots if slot.tensor in empty}
    stand_ins: dict[Tensor, Tensor] = {}
    for owner, table, key, tensor in slots:
        if tensor in empty and tensor not in stand_ins:
            start = (math.nan if _has_nan(tensor) else 0) if is_blank else 1
            stand_ins[tensor] = _like(tensor, torch.full(tensor.shape, start, dtype=tensor.dtype, device=CARD))
        if tensor in empty:
            table[key] = stand_ins[tensor]
        elif owner in owners and not isinstance(tensor, DTensor):  # the initialiser may read it
            table[key] = _like(tensor, tensor.to(CARD, copy=True))
        else:
            table[key] = _hollow(tensor)
    own_slots = [slot for slot in slots if slot.tensor in empty]
    try:
        _run([each for each in initialisers if not owners.isdisjoint(each.module.modules())], own_slots)
        for _, table, key, tensor in own_slots:  # an initialiser may assign a new tensor in place of filling one
            if table[key] is not stand_ins[tensor] and table[key] is not None and not table[key].is_meta:
                stand_ins[tensor].data = table[key].detach().to(CARD, tensor.dtype, copy=True)
    finally:
        for _, table, key, tensor in slots:
            table[key] = tensor
    return {tensor: stand_in.detach() for tensor, stand_in in stand_ins.items()}


def _run(initialisers: list[_Initialiser], slots: list[_Slot]) -> None:
    """Run the initialisers. Of the layers that share a weight, the first one fills it, as an embedding does."""
    first_owners: dict[Tensor, nn.Module] = {}
    for module, run in initialisers:
        own = [slot for slot in slots if slot.owner is module]
        borrowed = [slot for slot in own if first_owners.setdefault(slot.tensor, module) is not module]
        kept = [slot.table[slot.key] for slot in borrowed]
        for slot in borrowed:
            slot.table[slot.key] = _hollow(slot.tensor)
        try:
            run()
        except (RuntimeError, TypeError) as error:
            raise MisconfigurationException(
                f"{type(module).__name__} was built on the meta device, and its initialiser failed. FSDP calls it"
                " without arguments, once for each unit, with the other units on the meta device. Let it fill each"
                f" tensor in place and by itself, {_REMEDY}. It said: {error}"
            ) from error
        for slot, stand_in in zip(borrowed, kept, strict=True):
            slot.table[slot.key] = stand_in


def _initialisers(module: Any) -> Iterator[_Initialiser]:
    """List the initialisers of a module and its parts, in the order in which their constructors call them."""
    for child in module.children():
        yield from _initialisers(child)
    if hasattr(module, "reset_parameters"):
        yield _Initialiser(module, module.reset_parameters)
    elif isinstance(module, nn.MultiheadAttention | nn.Transformer):
        yield _Initialiser(module, partial(_internals.reset_attention, module))
    if _is_transformers_model(module):
        for part in _parts_of_transformers_model(module):
            yield _Initialiser(part, partial(_internals.initialise_as_transformers, module, part))


def _parts_of_transformers_model(module: nn.Module) -> Iterator[nn.Module]:
    """List a model's parts, inner ones first, without the models within it, which have initialisers of their own."""
    for child in module.children():
        if not _is_transformers_model(child):
            yield from _parts_of_transformers_model(child)
    yield module


def _is_transformers_model(module: nn.Module) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(module, modeling.PreTrainedModel)


def _refuse_unfilled(model: nn.Module, unfilled: set[Tensor]) -> None:
    paths = {module: path for path, module in model.named_modules()}
    names = [
        f"`{'.'.join(filter(None, (paths[owner], key)))}` of {type(owner).__name__}"
        for owner, _, key, tensor in _slots(model)
        if tensor in unfilled
    ]
    if names:
        raise MisconfigurationException(
            f"The model was built on the meta device, and nothing gives values to the whole of {', '.join(names)}."
            f" Fill each in the `reset_parameters` of its module, {_REMEDY}."
        )


def _slots(module: nn.Module) -> Iterator[_Slot]:
    for owner in module.modules():
        for table in (torch_internals.own_parameters(owner), torch_internals.own_buffers(owner)):
            yield from (_Slot(owner, table, key, tensor) for key, tensor in table.items() if tensor is not None)


def _like(tensor: Tensor, values: Tensor) -> Tensor:
    """Make the values a parameter, if the tensor is one."""
    return nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values


def _hollow(tensor: Tensor) -> Tensor:
    return _like(tensor, torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))


def _has_nan(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _blank(values: Tensor) -> Tensor:
    """Mark the elements that still are as a blank stand-in starts."""
    return values.isnan() if _has_nan(values) else values == 0
