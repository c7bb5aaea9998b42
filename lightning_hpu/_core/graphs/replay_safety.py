"""Whether replaying a module gives what running it gives. A replay repeats the card's work and skips the Python."""

import dis
import enum
import inspect
import logging
import operator
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from lightning_hpu._core import bridge, stalls, torch_internals
from lightning_hpu._core.torch_internals import tree_flatten, tree_leaves

_PLAIN = (type(None), bool, int, float, str, torch.dtype, torch.device, enum.Enum)
OPAQUE = (ModuleType, logging.Logger)
_NOT_FOLLOWED = (*OPAQUE, type, nn.Module, FunctionType, MethodType)
_DEPTH, _MOST_ITEMS = 2, 256  # this is read at every call
_IGNORED = {*torch_internals.MODULE_ATTRIBUTES, *bridge.ADDED_ATTRIBUTES} - {"training", *torch_internals.MODULE_HOOKS}
_STALLS = {"host_read": "reads a value from the card", "dynamic_shape": "has a shape that depends on values"}


def is_replayable(value: Any) -> bool:
    """Whether a graph can take or return this: a tensor on the card, or a constant."""
    return value.device.type == "hpu" if isinstance(value, Tensor) else isinstance(value, _PLAIN)


def python_state(module: nn.Module) -> tuple[Hashable, ...]:
    """Summarise what the module's Python can read: classes, modes, settings, hooks, globals and its tensors."""
    seen: set[int] = set()
    parts = list(module.modules())
    state: list[Hashable] = [summary for part in parts for summary in own_state(part, seen).values()]
    kinds = tuple(map(type, parts))
    for kind in dict.fromkeys(kinds):
        shared = [*named_globals(kind), *(vars(base).get(name) for base, name in _class_attributes(kind))]
        state += [_summary(value, _DEPTH, seen) for value in shared]
    return kinds, *state


def own_state(module: nn.Module, seen: set[int]) -> dict[str, Hashable]:
    """Summarise each attribute, buffer and parameter of this module alone. `seen` collects the objects followed."""
    state = {name: _summary(value, _DEPTH, seen) for name, value in vars(module).items() if name not in _IGNORED}
    state |= {name: id(buffer) for name, buffer in torch_internals.own_buffers(module).items()}
    parameters = torch_internals.own_parameters(module)
    return state | {name: (id(p), p.requires_grad) for name, p in parameters.items() if p is not None}


def _summary(value: Any, depth: int, seen: set[int]) -> Hashable:
    """Follow small containers and objects such as a config. What many modules share is followed once."""
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, Tensor):  # a graph keeps the value that a tensor on the host had at its capture
        return id(value), value.is_cpu and not value.is_inference() and torch_internals.version(value)
    is_container = isinstance(value, list | tuple | dict | set | deque)
    if not is_container and isinstance(value, _NOT_FOLLOWED):
        return id(value)
    if type(value).__module__ == "numpy" and hasattr(value, "tobytes"):
        return (value.shape, value.tobytes()) if value.size <= _MOST_ITEMS else id(value)
    items = value if is_container else getattr(value, "__dict__", ())
    outline: Hashable = len(items) if is_container else id(value)
    if isinstance(value, deque) and value:  # a full one keeps its length
        outline = outline, id(value[0]), id(value[-1])
    if not (items and depth) or len(items) > _MOST_ITEMS or id(value) in seen:
        return outline
    seen.add(id(value))
    return outline, *(
        _summary(item, depth - 1, seen) for item in (items.values() if isinstance(items, dict) else items)
    )


def named_globals(kind: type) -> list[Any]:
    """Return the present values of the global variables that the `forward` of this class, or of a base, names."""
    return [variables.get(name) for variables, name in _globals_of(kind)]


@cache
def _globals_of(kind: type) -> list[tuple[dict[str, Any], str]]:
    forwards = [inspect.unwrap(each) for base in kind.__mro__ if inspect.isfunction(each := vars(base).get("forward"))]
    functions = filter(inspect.isfunction, forwards)
    return [(each.__globals__, name) for each in functions for name in sorted(_global_names(each.__code__))]


def _global_names(code: CodeType) -> set[str]:
    names = {step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL")}
    return names.union(*(_global_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


@cache
def _class_attributes(kind: type) -> list[tuple[type, str]]:
    """List where the class and its bases keep their `forward`, and their values that are no methods."""
    return [
        (base, name)
        for base in kind.__mro__
        if base not in nn.Module.__mro__
        for name, value in vars(base).items()
        if name == "forward" or not (name.startswith("__") or hasattr(type(value), "__get__"))
    ]


def addresses(module: nn.Module) -> list[int]:
    """Where the module's tensors lie. A graph goes on reading there after `tensor.data = ...` has moved one."""
    held = (value for part in module.modules() for kind in _tensor_holders(part) for value in kind.values())
    return [value.data_ptr() for value in held if isinstance(value, Tensor)]


def _tensor_holders(module: nn.Module) -> tuple[dict[str, Any], ...]:
    return torch_internals.own_parameters(module), torch_internals.own_buffers(module), vars(module)


def has_hooks(module: nn.Module) -> bool:
    hooks = [hook for part in module.modules() for hook in torch_internals.module_hooks(part)]
    hooks += [hook for parameter in module.parameters() for hook in torch_internals.backward_hooks(parameter)]
    # In lazy mode the bridge hooks every module, only to name graph nodes.
    return not all(map(bridge.owns, hooks))


def draws_on_host(func: Any, result: Any) -> bool:
    """Tell whether an operator has drawn random numbers on the host."""
    return torch.Tag.nondeterministic_seeded in func.tags and getattr(tree_leaves(result)[0], "is_cpu", False)


@contextmanager
def watch_operators(report: Callable[[str], None]) -> Iterator[None]:
    """Report each operator that a replay would get wrong, while the module that calls it is running."""
    fallbacks = bridge.cpu_fallbacks()

    def observe(func: Any, args: Any, kwargs: Any, result: Any) -> None:
        nonlocal fallbacks
        earlier, fallbacks = fallbacks, bridge.cpu_fallbacks()
        if fallbacks != earlier:
            report(f"runs `{func.overloadpacket.__name__}` on the CPU at {stalls.calling_line()}")
        elif stall := stalls.classify(func, args, kwargs, result):
            report(f"{_STALLS[stall]} at {stalls.calling_line()}")
        elif func.namespace in ("c10d", "_c10d_functional") and not bridge.captures_collectives():
            report("talks to other ranks without PT_HPU_ENABLE_LAZY_COLLECTIVES=true")
        elif draws_on_host(func, result):
            report(f"draws random numbers on the host at {stalls.calling_line()}")

    with stalls.OperatorWatcher(observe):
        yield


def run_and_check(module: nn.Module, call: Callable[[], Any], arguments: Any) -> tuple[Any, str | None]:
    """Run the call as usual. Return its result, and what it did outside the card that a replay would not do."""
    leaves, layout = tree_flatten(arguments)
    inputs = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    state, versions = python_state(module), _versions(inputs)
    result = call()
    if has_hooks(module):
        return result, "has hooks"
    if python_state(module) != state:
        return result, "changes its own attributes or a global variable"
    if _versions(inputs) != versions:
        return result, "changes an input in place"
    leaves_after, layout_after = tree_flatten(arguments)
    if layout_after != layout or not all(map(operator.is_, leaves_after, leaves)):
        return result, "changes a list, dict or other container among its arguments"
    for leaf in tree_leaves(result):
        if not is_replayable(leaf):
            hint = " (pass `use_cache=False`)" if type(leaf).__name__.endswith("Cache") else ""
            return result, f"returns a {'CPU tensor' if isinstance(leaf, Tensor) else type(leaf).__name__}{hint}"
    return result, None


def _versions(tensors: Sequence[Tensor]) -> list[int]:
    return [torch_internals.version(tensor) for tensor in tensors if not tensor.is_inference()]
