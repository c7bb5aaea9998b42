"""Puts a function in front of a method or of another function."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any


def replace(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """From now on `owner.name(...)` is `replacement(stock, ...)`, under the stock function's signature."""
    stock = getattr(owner, name)
    setattr(owner, name, functools.wraps(stock)(lambda *args, **kwargs: replacement(stock, *args, **kwargs)))


@contextmanager
def replaced(owner: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    own = vars(owner).get(name)
    replace(owner, name, replacement)
    try:
        yield
    finally:
        if own is None:
            delattr(owner, name)
        else:
            setattr(owner, name, own)


@contextmanager
def with_forward(forwards: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    """Meanwhile each module instance runs its entry in place of the `forward` of its class."""
    for module, forward in forwards.items():
        module.forward = forward
    try:
        yield
    finally:
        for module in forwards:
            del module.forward
