"""Puts a fix in front of the card's kernel."""

import threading
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.library import Library

from lightning_hpu._core import torch_internals
from lightning_hpu._core.torch_internals import Operator

Fix = Callable[..., Any]
"""Takes the operator and then its arguments. Within a fix, every operator is the card's own."""


class _Thread(threading.local):
    is_in_fix = False


_thread = _Thread()


def replace(library: Library, name: str, fix: Fix, *, when: Callable[..., bool], traced: bool = True) -> None:
    """Replace an ATen operator for the arguments that `when` accepts. Autograd differentiates what the fix does.

    Inference mode skips the autograd key, and `torch.compile` sees only that, so a `traced` fix takes both keys.
    """
    op = torch_internals.operator(f"aten::{name}")
    for key in ("AutogradHPU", "HPU") if traced else ("HPU",):
        wrap(library, op, key, partial(_run_fix, partial(fix, op), when))


def replace_kernel(
    library: Library, name: str, fix: Fix, *, when: Callable[..., bool], out: str | None = None, in_place: bool = False
) -> None:
    """Replace the values of an ATen operator such as `max.dim`, beneath autograd, which keeps PyTorch's own gradient.

    The fix also serves the overload named `out`, and the form that works in place.
    """
    op = torch_internals.operator(f"aten::{name}")
    base, dot, overload = name.partition(".")
    is_pointwise, forms = torch.Tag.pointwise in op.tags, {op: partial(fix, op)}
    if out is not None:
        out_op = torch_internals.operator(f"aten::{base}.{out}")
        forms[out_op] = partial(_write_results, forms[op], torch_internals.out_arguments(out_op), is_pointwise)
    if in_place:
        forms[torch_internals.operator(f"aten::{base}_{dot}{overload}")] = partial(_write_in_place, forms[op])
    for form, its_fix in forms.items():
        if not torch_internals.has_kernel(form, "HPU"):
            continue
        run = partial(_run_fix, its_fix, when)
        operands = torch_internals.read_tensor_places(form) if is_pointwise else []
        _take_key(library, form, "HPU", run, operands)
        _take_key(library, form, "AutogradHPU", run, operands)


def _take_key(library: Library, op: Operator, key: str, run: Callable[..., Any], operands: list[int]) -> None:
    stock = torch.library.get_kernel(op, key)
    may_have_scalars = any(operands)  # a lone first operand is on the card

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if may_have_scalars:
            args = _with_scalars_on_card(args, operands)
        if key == "HPU":
            return run(partial(stock.call_boxed, keys), *args, **kwargs)
        if _thread.is_in_fix or not torch_internals.reaches_python(keys):
            return stock.call_boxed(keys, *args, **kwargs)
        with _BeneathAutograd(op, run):
            return stock.call_boxed(keys, *args, **kwargs)

    register(library, op, key, torch_internals.hidden_from_dynamo(kernel), with_keyset=True)


class _BeneathAutograd(torch_internals.DispatchMode):
    """Applies a fix between autograd and a tracer or a watcher, which would otherwise see only the faulty operator."""

    def __init__(self, op: Operator, run: Callable[..., Any]) -> None:
        super().__init__()
        self._op, self._run = op, run

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (partial(self._run, func) if func is self._op else func)(*args, **(kwargs or {}))


def _with_scalars_on_card(args: tuple[Any, ...], operands: list[int]) -> tuple[Any, ...]:
    """Move CPU scalars to the card, as the bridge would mark them. One that it has marked arrives as a number."""
    card = next((arg.device for arg in args if isinstance(arg, Tensor) and not arg.is_cpu), None)

    def moved(operand: Any) -> Any:
        if isinstance(operand, int | float):
            return torch.full((), operand, device=card)
        return operand.to(card, non_blocking=True) if operand is not None and operand.dim() == 0 else operand

    return tuple(moved(arg) if place in operands else arg for place, arg in enumerate(args))


def wrap(library: Library, op: Operator, key: str, wrapper: Callable[..., Any]) -> None:
    """Have `wrapper` called with the kernel that the operator has for this key, and then with the arguments."""
    if not torch_internals.has_kernel(op, key):
        return
    stock = torch.library.get_kernel(op, key)

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        return wrapper(partial(stock.call_boxed, keys), *args, **kwargs)

    register(library, op, key, torch_internals.hidden_from_dynamo(kernel), with_keyset=True)


def register(library: Library, op: Operator, key: str, kernel: Callable[..., Any], with_keyset: bool = False) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library.impl(op, kernel, key, with_keyset=with_keyset, allow_override=True)


def _run_fix(fix: Fix, when: Callable[..., bool], stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if _thread.is_in_fix or not when(*args, **kwargs):
        return stock(*args, **kwargs)
    _thread.is_in_fix = True
    try:
        with torch_internals.without_autocast():
            return fix(*args, **kwargs)
    finally:
        _thread.is_in_fix = False


def _write_results(fix: Fix, names: list[str], may_cast: bool, /, *args: Any, **kwargs: Any) -> Any:
    outs = tuple(kwargs.pop(name) for name in names)
    results = fix(*args, **kwargs)
    for out, result in zip(outs, results if len(outs) > 1 else [results], strict=True):
        _check_target(out, result, may_cast)
        if out.shape != result.shape:
            out.resize_(result.shape)
        out.copy_(result)
    return outs if len(outs) > 1 else outs[0]


def _write_in_place(fix: Fix, x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    result = fix(x, *args, **kwargs)
    _check_target(x, result, may_cast=True)
    return x.copy_(result)


def _check_target(target: Tensor, result: Tensor, may_cast: bool) -> None:
    """Refuse what PyTorch's kernels refuse, and `copy_` would convert without a word."""
    if target.device != result.device:
        raise RuntimeError(f"Expected out tensor to have device {result.device}, but got {target.device} instead")
    if not (torch.can_cast(result.dtype, target.dtype) if may_cast else result.dtype == target.dtype):
        raise RuntimeError(f"Expected out tensor to have dtype {result.dtype}, but got {target.dtype} instead")
