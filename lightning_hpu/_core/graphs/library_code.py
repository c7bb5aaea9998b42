"""Tells the modules that run only library code from those that run some of the user's.

No guard can see all that a user's Python reads and writes. What the libraries' layers read is in their attributes.
"""

import inspect
import sys
from collections import deque
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn

from lightning_hpu._core import bridge, torch_internals
from lightning_hpu._core.graphs import replay_safety

_OURS = ("lightning_hpu.", "lightning_hpu_recipes.")
_OF_MODULES = ("torch.nn.", "transformers.", "diffusers.", "peft.", *_OURS)
_PACKAGES = {"torch", "numpy", "huggingface_hub", *(name.split(".")[0] for name in _OF_MODULES)}


def is_all(module: nn.Module) -> bool:
    """Tell whether no class, `forward` or attribute in the module's tree is the user's."""
    parts = list(module.modules())
    seen = {id(part): part for part in parts}
    return all(_is_stock(kind, seen) for kind in set(map(type, parts))) and all(_is_as_built(p, seen) for p in parts)


def _is_stock(kind: type, seen: dict[int, Any]) -> bool:
    """A script may also have replaced the class's `forward`, or a function that it names."""
    if not all(base.__module__.startswith(_OF_MODULES) for base in kind.__mro__ if issubclass(base, nn.Module)):
        return False
    named = [value for value in replay_safety.named_globals(kind) if callable(value) or isinstance(value, Mapping)]
    return _are_known([kind, inspect.getattr_static(kind, "forward"), *named], seen)


def _is_as_built(module: nn.Module, seen: dict[int, Any]) -> bool:
    own = vars(module)
    # Libraries too replace an instance's `forward`, to offload weights or to cache results.
    if "forward" in own and not _home(getattr(own["forward"], "func", None)).startswith(_OURS):
        return False
    skipped = {"forward", *torch_internals.MODULE_ATTRIBUTES, *bridge.ADDED_ATTRIBUTES}
    return _are_known([value for name, value in own.items() if name not in skipped], seen)


def _are_known(values: Iterable[Any], seen: dict[int, Any]) -> bool:
    """Tell whether these values, and all that they hold, come from the libraries or from Python itself."""
    pending = list(values)
    while pending:
        value = pending.pop()
        if id(value) in seen or isinstance(value, Tensor):
            continue
        seen[id(value)] = value  # kept, so that its id is not used again
        if not _is_library(_home(value)):
            return False
        pending += _contents(value)
    return True


def _is_library(home: str) -> bool:
    package, *inner = home.split(".")
    if package == "kernels":  # Hugging Face's wraps layers of Transformers, but the name is a common one
        return "layer" in inner
    return package in _PACKAGES or package in sys.stdlib_module_names


def _home(value: Any) -> str:
    """Name the Python module that defines this. A function's `__module__` may be copied from one that it wraps."""
    if inspect.isfunction(value):
        return str(value.__globals__.get("__name__"))
    return str((value if inspect.isclass(value) else type(value)).__module__)


def _contents(value: Any) -> Iterable[Any]:
    if isinstance(value, Mapping):
        return value.values()
    if isinstance(value, list | tuple | set | frozenset | deque):
        return value
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if inspect.ismethod(value):
        return value.__func__, value.__self__
    if inspect.isclass(value):
        return value.__mro__
    if inspect.isfunction(value):
        return [getattr(value, "__wrapped__", None)]
    return () if isinstance(value, replay_safety.OPAQUE) else getattr(value, "__dict__", {}).values()
