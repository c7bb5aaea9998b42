"""Turns an object of one of Lightning's own strategies into ours, with the same arguments.

The object itself changes its class, since a script may go on using it. The arguments are read from its attributes,
so that they include what the script has set since it made the object.
"""

import inspect
from typing import Any, NamedTuple

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException

from lightning_hpu._core.distributed.collectives import BACKEND
from lightning_hpu._core.stock_internals import PARTS, SINGLE_DEVICE, Arguments

_LIBRARIES = ("lightning", "pytorch_lightning", "lightning_fabric", "lightning_hpu")
_READ_ONCE = "_read_at_conversion"  # where a converted object keeps the values that nothing reads again
_DEVICE = SINGLE_DEVICE.kept["device"]


class _Counterpart(NamedTuple):
    ours: Any
    arguments: Arguments


_COUNTERPARTS: dict[type, _Counterpart] = {}


def add(stock: Any, ours: type, arguments: Arguments) -> None:
    """Have objects of the class `stock` become `ours` on a card."""
    _COUNTERPARTS[stock] = _Counterpart(ours, arguments)
    stock.register(ours)  # so that `isinstance` gives the same answer after the conversion


def is_convertible(strategy: Any) -> bool:
    """Tell whether this is an object of a class that has a counterpart. A subclass has none."""
    return type(strategy) in _COUNTERPARTS


def convert(strategy: Any) -> None:
    """Make the object one of ours, or refuse it and leave it as it was."""
    stock, before = type(strategy), dict(vars(strategy))
    ours, table = _COUNTERPARTS[stock]
    _refuse_unknown_arguments(strategy, table)
    arguments = _read_arguments(strategy, table)
    settings = {name: before[name] for name in (*table.kept.values(), *table.holders) if name in before}
    vars(strategy).clear()
    strategy.__class__ = ours
    try:
        ours.__init__(strategy, **arguments)
    except Exception:
        strategy.__class__, strategy.__dict__ = stock, before
        raise
    vars(strategy)[_READ_ONCE] = {
        name: dict(value) if isinstance(value, dict) else value
        for name, value in settings.items()
        if name not in vars(strategy)
    }
    strategy.__dict__ = before | vars(strategy) | {name: before[name] for name in PARTS.values() if before.get(name)}


def require_unchanged(strategy: Any) -> None:
    """Refuse a setting of the stock class that was changed after the conversion, and so would have no effect."""
    for name, value in vars(strategy).get(_READ_ONCE, {}).items():
        if vars(strategy)[name] != value:
            raise MisconfigurationException(
                f"The strategy's `{name}` was changed after the Trainer or Fabric was built, which is too late on a"
                " card. Pass the value to the strategy's constructor."
            )


def named_devices(strategy: Any) -> dict[str, str]:
    """Return the type of device that each argument of a convertible object names, if it names any."""
    state, named = vars(strategy) if is_convertible(strategy) else {}, {}
    if accelerator := state.get(PARTS["accelerator"]):
        named["accelerator"] = _device_type(accelerator)
    if devices := state.get(PARTS["parallel_devices"]):
        named["parallel_devices"] = torch.device(devices[0]).type
    if _DEVICE in state:
        named["device"] = state[_DEVICE].type
    return named


def clear_devices(strategy: Any) -> None:
    """Make a convertible object name no device but a card."""
    for name, device_type in named_devices(strategy).items():
        if device_type != "hpu":
            setattr(strategy, PARTS.get(name, _DEVICE), torch.device("hpu") if name == "device" else None)


def remedy(kind: type) -> str:
    """Say what to use on a card in place of a class of strategies."""
    base = next((base for base in kind.__mro__ if base.__module__.partition(".")[0] in _LIBRARIES), kind)
    if base is not kind and base in _COUNTERPARTS:
        ours = next(each for each in _COUNTERPARTS[base].ours.__mro__ if "strategy_name" in vars(each))
        return f"Derive it from `{ours.__module__.partition('.strategies')[0]}.{ours.__name__}`, not {base.__name__}."
    return f'Use `strategy="{closest_name(base.__name__)}"`.'


def closest_name(name: str) -> str:
    """Return the name of our strategy that does the job of the one with this name or class name."""
    if any(word in name.lower() for word in ("fsdp", "deepspeed")):
        return "hpu_fsdp"
    return "hpu_single" if "single" in name.lower() else "hpu_fast_ddp"


def _device_type(accelerator: Any) -> str:
    if isinstance(accelerator, str):
        return accelerator
    return str(accelerator.name())


def _read_arguments(strategy: Any, table: Arguments) -> dict[str, Any]:
    """Return the arguments for our constructor, and refuse those that it cannot honour."""
    stock, state = type(strategy), vars(strategy)
    offered = inspect.signature(stock.__init__).parameters
    arguments = {name: state[attribute] for name, attribute in table.kept.items() if name in offered}
    arguments |= table.unfold(state)
    faults = []
    for name, (honoured, cure) in table.limited.items():
        if name in arguments and arguments.pop(name) not in honoured:
            faults.append(f"`{name}`. {cure}.")
    if (backend := arguments.get("process_group_backend")) == "nccl":
        arguments["process_group_backend"] = BACKEND  # which is to cards what NCCL is to GPUs
    elif backend is not None and BACKEND not in backend:
        faults.append(f"`process_group_backend={backend!r}`. Leave it out: cards communicate through HCCL.")
    taken = inspect.signature(_COUNTERPARTS[stock].ours.__init__).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in taken.values()):
        faults += [f"`{name}`. Leave it out." for name in arguments if name not in taken]
    if faults:
        raise MisconfigurationException(f"A card cannot honour {stock.__name__}'s " + " Nor ".join(faults))
    return arguments


def _refuse_unknown_arguments(strategy: Any, table: Arguments) -> None:
    """Refuse an argument that a later Lightning has added, if the object differs from one made without it."""
    stock = type(strategy)
    _, *parameters = inspect.signature(stock.__init__).parameters.values()
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    unknown = [each.name for each in named if each.name not in (*PARTS, *table.kept, *table.folded)]
    if not unknown:
        return
    plain = stock(**{each.name: None for each in named if each.default is each.empty})
    known = (*PARTS.values(), *table.kept.values(), *table.holders)
    changed = [
        name.lstrip("_")
        for name, value in vars(plain).items()
        if name not in known and not _is_same(value, vars(strategy)[name])
    ]
    if changed:
        names = " or ".join(f"`{name}`" for name in [name for name in unknown if name in changed] or unknown)
        raise MisconfigurationException(
            f"This release of lightning_hpu does not know {stock.__name__}'s {names}. Leave it at its default, or"
            " upgrade lightning_hpu."
        )


def _is_same(one: Any, other: Any) -> bool:
    """Compare two values, and helper objects that define no equality by their attributes."""
    is_helper = type(one) is type(other) and hasattr(one, "__dict__") and not inspect.isroutine(one)
    return bool(one == other or (is_helper and vars(one) == vars(other)))
