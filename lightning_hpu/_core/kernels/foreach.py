"""Keeps foreach calls from compiling again and again.

The bridge compiles a call's Python numbers into its graph, and optimizers have new ones in every step. So these
versions pass them as tensors. And in eager mode it compiles a long list at every call, so they pass it in pieces.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.library import Library

from lightning_hpu._core import bridge, torch_internals
from lightning_hpu._core.kernels.dispatch import wrap
from lightning_hpu._core.torch_internals import Operator

Numbers = float | Sequence[float]

# The light compiler of eager mode takes 16 nodes. A tensor needs up to four in these operators, and two in the others.
_NODES, _COMPOUND = 16, ("_foreach_lerp", "_foreach_addc")
_TYPES = (torch.float32, torch.bfloat16, torch.float64)
_TEMPORARY_BYTES = 256 << 20


def register(library: Library) -> None:
    fixes = {_foreach(name): fix for name, fix in _fixes_for_numbers()}
    for op in fixes if bridge.is_lazy() else torch_internals.card_operators("aten::_foreach_"):
        longest = _NODES // (4 if op.overloadpacket.__name__.startswith(_COMPOUND) else 2)
        wrap(library, op, "HPU", partial(_call, fixes.get(op), None if bridge.is_lazy() else longest))


def _foreach(name: str) -> Operator:
    return torch_internals.operator(f"aten::_foreach_{name}")


def _fixes_for_numbers() -> Iterator[tuple[str, Callable[..., Any]]]:
    for overload in ("Scalar", "ScalarList"):
        for name in ("mul", "mul_", "div", "div_"):
            yield f"{name}.{overload}", partial(_with_tensors, _foreach(f"{name}.List"))
        for name in ("addcmul_", "addcdiv_"):
            yield f"{name}.{overload}", partial(_add_scaled_pairs, name)
    yield "add_.ScalarList", partial(_with_tensors, _foreach("add_.List"))
    yield "add_.List", _add_scaled
    yield "lerp_.Scalar", _interpolate


def _call(fix: Any, longest: int | None, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if fix and _has_numbers_for_floats(*args, **kwargs) and (result := fix(*args, **kwargs)) is not NotImplemented:
        return result
    count = next(len(arg) for arg in args if isinstance(arg, list))
    # The bridge would mark a CPU scalar, and no later call could then hand that to this kernel.
    args = tuple(arg.clone() if isinstance(arg, Tensor) and arg.is_cpu else arg for arg in args)
    if longest is None or count <= longest or any(isinstance(arg, list) and len(arg) != count for arg in args):
        return stock(*args, **kwargs)
    pieces = [
        stock(*(arg[start : start + longest] if _has_one_for_each(arg, count) else arg for arg in args), **kwargs)
        for start in range(0, count, longest)
    ]
    return None if pieces[0] is None else [result for piece in pieces for result in piece]


def _has_one_for_each(argument: Any, count: int) -> bool:
    return isinstance(argument, list) or (isinstance(argument, Tensor) and argument.shape == (count,))


def _has_numbers_for_floats(*args: Any, **kwargs: Any) -> bool:
    """A factor must not change the result's type. float16 is left out, as a scaled operand could underflow."""
    lists = [arg for arg in args if isinstance(arg, list) and arg and isinstance(arg[0], Tensor)]
    has_numbers = len(lists) < len(args) + len(kwargs)  # the dispatcher leaves out a factor of 1
    fits = all(
        len(arg) == len(args[0]) > 0 for arg in args if isinstance(arg, list)
    )  # or the kernel says what is wrong
    return has_numbers and fits and all(x.dtype in _TYPES and not x.is_cpu for tensors in lists for x in tensors)


def _with_tensors(by_tensors: Operator, tensors: list[Tensor], numbers: Numbers) -> Any:
    return by_tensors(tensors, _on_card(numbers, tensors))


def _interpolate(targets: list[Tensor], ends: list[Tensor], weight: float) -> Any:
    if not _are_wide(targets, ends):
        return NotImplemented  # a weight of 16 bits would be rounded
    return _foreach("lerp_.List")(targets, ends, _on_card(weight, targets))


def _add_scaled(targets: list[Tensor], others: list[Tensor], *, alpha: float) -> None:
    if _are_wide(targets, others):
        _accumulate(_foreach("add_.List"), alpha, targets, others)
        return
    for target, other in zip(targets, others, strict=True):
        target.add_(other, alpha=alpha)


def _add_scaled_pairs(name: str, targets: list[Tensor], first: list[Tensor], second: list[Tensor], by: Numbers) -> None:
    if _are_wide(targets, first, second):
        _accumulate(_foreach(f"{name}.Scalar"), by, targets, first, second)
        return
    for target, x, y, number in zip(targets, first, second, _each(by, targets), strict=True):
        getattr(target, name)(x, y, value=number)


def _are_wide(*lists: list[Tensor]) -> bool:
    """In 16 bits, a product of its own would be rounded. There the single operators serve, which take any number."""
    return all(x.dtype == torch.float32 for tensors in lists for x in tensors)


def _accumulate(add: Operator, numbers: Numbers, targets: list[Tensor], scaled: list[Tensor], *rest: Any) -> None:
    factors = _on_card(numbers, scaled)
    for part in _parts(scaled):
        products = torch_internals.foreach_mul(scaled[part], factors[part])
        add(targets[part], products, *(tensors[part] for tensors in rest))


def _each(numbers: Numbers, tensors: list[Tensor]) -> Sequence[float]:
    return numbers if isinstance(numbers, Sequence) else [numbers] * len(tensors)


def _on_card(numbers: Numbers, tensors: list[Tensor]) -> list[Tensor]:
    """Return one scalar for each tensor. Equal numbers share theirs."""
    # A float32 scalar leaves the type of any tensor alone, except of another scalar.
    wanted = [(n, torch.float32 if x.dim() else x.dtype) for n, x in zip(_each(numbers, tensors), tensors, strict=True)]
    made = {(n, dtype): tensors[0].new_empty((), dtype=dtype).fill_(n) for n, dtype in dict.fromkeys(wanted)}
    return [made[key] for key in wanted]


def _parts(tensors: list[Tensor]) -> Iterator[slice]:
    start = size = 0
    for end, tensor in enumerate(tensors, start=1):
        size += tensor.nbytes
        if size >= _TEMPORARY_BYTES or end == len(tensors):
            yield slice(start, end)
            start, size = end, 0
