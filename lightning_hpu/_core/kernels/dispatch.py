"""Puts a fix in front of the card's kernel."""

import threading
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.library import Library

from lightning_hpu._core import torch_internals
from lightning_hpu._core.torch_internals import Operator

Fix = Callable[..., Any]
"""Takes the operator and then its arguments. Within a fix, every operator is the card's own."""


class _Thread(threading.local):
    is_in_fix = False


_thread = _Thread()


def replace(
    library: Library, name: str, fix: Fix, *, when: Callable[..., bool], out: str | None = None, traced: bool = True
) -> None:
    """Replace an ATen operator such as `max.dim`, and its overload named `out`, for the arguments that `when` accepts.

    Inference mode skips the autograd key, and `torch.compile` sees only that, so a `traced` fix takes both keys.
    """
    op = torch_internals.operator(f"aten::{name}")
    for key in ("AutogradHPU", "HPU") if traced else ("HPU",):
        wrap(library, op, key, partial(_run_fix, partial(fix, op), when))
    if out is not None:
        out_op = torch_internals.operator(f"aten::{name.partition('.')[0]}.{out}")
        writing = partial(_write_results, partial(fix, op), torch_internals.out_arguments(out_op))
        wrap(library, out_op, "HPU", partial(_run_fix, writing, when))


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


def _write_results(fix: Fix, names: list[str], /, *args: Any, **kwargs: Any) -> Any:
    outs = tuple(kwargs.pop(name) for name in names)
    results = fix(*args, **kwargs)
    for out, result in zip(outs, results if len(outs) > 1 else [results], strict=True):
        if out.shape != result.shape:
            out.resize_(result.shape)
        out.copy_(result)
    return outs if len(outs) > 1 else outs[0]
