"""Stands in front of every collective of `torch.distributed`, whoever makes it: to count it, or to refuse it."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_hpu._core import torch_internals
from lightning_hpu._core.distributed import _internals


class Call(NamedTuple):
    """A collective that is about to be made. `tensors` are those that it writes or sends, in the operator's lists."""

    name: str
    ranks: tuple[int, ...]
    tensors: Any
    device_type: str | None


guards: list[Callable[[Call], None]] = []
"""Once `install` has been called, each is told of every call beforehand, and may raise."""

gates: list[Callable[[], None]] = []
"""Each may hold back a call that other ranks must join, be it a collective or an exchange between the hosts."""

made: Counter[tuple[str, tuple[int, ...]]] = Counter()
"""How many calls this rank has begun, by their channel and the ranks that must join them.

A channel is a type of device, `"barrier"` or `"exchange"`. Calls pair up in their order within a channel.
"""


@contextmanager
def joining(channel: str, ranks: tuple[int, ...]) -> Iterator[None]:
    """Count a call that `ranks` must join, from before it begins, since it may never return."""
    for gate in gates:
        gate()
    made[channel, ranks] += 1
    try:
        yield
    except BaseException:
        made[channel, ranks] -= 1
        raise


@cache
def install() -> torch.library.Library:
    """Register our kernels, for as long as the process lives."""
    library = torch.library.Library("c10d", "IMPL")
    for op in torch_internals.overloads("c10d::"):
        if "process_group" in _internals.argument_names(op):
            # On the HPU key, we would hold the GIL while the bridge's kernel waits, and so stop the job's watcher.
            library.impl(op, torch_internals.hidden_from_dynamo(_kernel(op)), "BackendSelect", with_keyset=True)
    return library


def _kernel(op: torch_internals.Operator) -> Callable[..., Any]:
    name, arguments = op.overloadpacket.__name__, _internals.argument_names(op)
    group = arguments.index("process_group")
    peer = next((arguments.index(role) for role in ("dst", "src") if role in arguments), None)

    def kernel(keys: Any, *args: Any) -> Any:
        collective = _internals.past_backend_select(op, keys)
        if (ranks := _internals.ranks_of(args[group])) is None:
            return collective(*args)
        call = Call(name, ranks, args[0], _device_type(args[:group]))
        for guard in guards:
            guard(call)
        channel = "barrier" if "barrier" in name else str(call.device_type)  # HCCL's barrier is the hosts' alone
        if channel != "hpu" and name.startswith(("send", "recv")):
            ranks = ()  # gloo can receive from any rank, so its counts would not match
        elif peer is not None:
            ranks = tuple(sorted((torch.distributed.get_rank(), ranks[args[peer]])))
        with joining(channel, ranks):
            return collective(*args)

    return kernel


def _device_type(tensors: Any) -> str | None:
    """Give the type of device of the first tensor in nested lists."""
    return tensors.device.type if isinstance(tensors, Tensor) else next(filter(None, map(_device_type, tensors)), None)
