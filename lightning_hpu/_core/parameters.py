"""Moves parameters between host and card.

In lazy mode a move makes new Parameter objects, which have neither the ties nor the hooks of the old ones.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NoReturn

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from lightning_hpu._core import bridge, torch_internals

_Slot = tuple[nn.Module, str]

_successors = WeakIdKeyDictionary()  # of each replaced parameter that someone still holds


def move(module: nn.Module, device: torch.device) -> None:
    """Move a module as `to` does, and keep its parameters' ties, hooks and attributes."""
    found = _parameters(module)
    attachments = [_attachments(parameter) for parameter, _ in found]
    for parameter, slots in found:
        if parameter.grad is not None and parameter.grad.requires_grad:  # from `create_graph`, which `to` refuses
            parameter.grad = parameter.grad.detach()
        for slot in slots[1:]:
            torch_internals.empty_parameter_slot(*slot)  # or each would get a copy of its own
    try:
        module.to(device)  # unlike `cpu()`, this makes the old objects stand for the new ones
    finally:
        for (old, slots), attached in zip(found, attachments, strict=True):
            owner, name = slots[0]
            new = owner.get_parameter(name)
            _put(new, slots[1:], {} if new is old else attached)


def convert_parameters(
    module: nn.Module, convert: Callable[[Tensor], Tensor], then: Callable[[nn.Parameter], Any] | None = None
) -> None:
    """Give each parameter the values `convert(values)`, on any device. `then` gets it before the next is touched.

    Use it in place of `parameter.data = ...`, which in lazy mode drops values that lie on another device.
    """
    found = _parameters(module)[::-1]
    while found:
        parameter, slots = found.pop()
        values = convert(parameter.data)
        if values.device == parameter.device or not (bridge.is_loaded() and bridge.is_lazy()):
            parameter.data = values
        else:
            attached = _attachments(parameter)
            parameter = nn.Parameter(values, parameter.requires_grad)
            _put(parameter, slots, attached)
        if then is not None:
            then(parameter)


@contextmanager
def replacing(module: nn.Module) -> Iterator[None]:
    """Note which of the module's parameters are replaced meanwhile, for `successor`."""
    before = _parameters(module)
    yield
    for old, slots in before:
        owner, name = slots[0]
        new = torch_internals.own_parameters(owner)[name]
        if new is not old:
            _successors[old] = new


def successor(parameter: Tensor) -> Tensor:
    """Return the parameter that has replaced this one in its model, or else itself."""
    current: Tensor = _successors.get(parameter, parameter)
    return current


def of_optimizers(optimizers: Iterable[Optimizer]) -> Iterator[Tensor]:
    """Yield the parameters that the optimizers train, as the model now has them."""
    return (successor(p) for optimizer in optimizers for group in optimizer.param_groups for p in group["params"])


def update_optimizer(optimizer: Optimizer) -> None:
    """Give an optimizer that was made before a move, or before sharding, the parameters that the model has now."""
    saved = optimizer.state_dict() if optimizer.state else None
    for group in optimizer.param_groups:
        group["params"][:] = map(successor, group["params"])
    if saved:  # loading moves it to the parameters' device
        optimizer.load_state_dict(saved)


@cache
def refuse_steps_on_replaced() -> None:
    """Install a hook that refuses to step parameters from before sharding, which get no gradients."""

    def check(optimizer: Optimizer, *_: Any) -> None:
        if _successors and any(p in _successors for group in optimizer.param_groups for p in group["params"]):
            raise MisconfigurationException(
                "This optimizer holds the parameters that the model had before it was sharded. Pass it to"
                " `fabric.setup` or `fabric.setup_optimizers`, or make it after `fabric.setup_module`."
            )

    register_optimizer_step_pre_hook(check)


def refuse_steps_after_a_round_trip(optimizer: Optimizer, models: Iterable[nn.Module]) -> list[RemovableHandle]:
    """Refuse steps after a trip to the CPU, which in lazy mode leaves the optimizer with the old parameters."""
    if not (isinstance(optimizer, Optimizer) and bridge.is_lazy()):
        return []
    found = [pair for model in models for pair in _parameters(model)]
    places, ties = [(old, *slots[0]) for old, slots in found], [slots for _, slots in found if len(slots) > 1]

    def check(*_: Any) -> None:
        for slots in ties:
            sharers: set[Any] = {torch_internals.own_parameters(owner).get(name) for owner, name in slots} - {None}
            if len(sharers) > 1 and any(p.requires_grad for p in sharers - set(of_optimizers([optimizer]))):
                _refuse_trip(*slots[0], "is no longer tied to the others that shared it")
        for old, owner, name in places:
            new = torch_internals.own_parameters(owner).get(name)
            if new is old or new is None or new.grad is None or new.grad is old.grad:
                continue
            if old in (held := set(of_optimizers([optimizer]))) and new not in held:
                _refuse_trip(owner, name, "was replaced, but the optimizer holds the old one, so it is not trained")

    return [optimizer.register_step_post_hook(check)]


def _refuse_trip(owner: nn.Module, name: str, harm: str) -> NoReturn:
    raise MisconfigurationException(
        f"The `{name}` of a {type(owner).__name__} {harm}. In lazy mode, moving a module to the CPU and back does that."
        " Leave it on the card, and copy what you need:"
        " `{name: value.cpu() for name, value in model.state_dict().items()}`."
    )


def require_initialized(module: nn.Module) -> None:
    for name, parameter in module.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise MisconfigurationException(
                f"`{name}` has no shape yet, so it can neither be shared among ranks nor, in lazy mode, go to the card."
                " Call the model once on the CPU before it is set up."
            )


def _parameters(module: nn.Module) -> list[tuple[nn.Parameter, list[_Slot]]]:
    """List each parameter once, with every place that holds it."""
    found: dict[int, tuple[nn.Parameter, list[_Slot]]] = {}
    for owner in module.modules():
        for name, parameter in owner.named_parameters(recurse=False, remove_duplicate=False):
            found.setdefault(id(parameter), (parameter, []))[1].append((owner, name))
    return list(found.values())


def _attachments(parameter: nn.Parameter) -> dict[str, Any]:
    attributes = {name: value for name, value in vars(parameter).items() if name not in bridge.ADDED_ATTRIBUTES}
    return attributes | torch_internals.tensor_hooks(parameter)


def _put(parameter: nn.Parameter, slots: list[_Slot], attachments: dict[str, Any]) -> None:
    for name, value in attachments.items():
        setattr(parameter, name, value)
    for owner, name in slots:
        setattr(owner, name, parameter)
