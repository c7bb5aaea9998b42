"""Emulation with shapes only, for estimates. One process stands for all ranks of a job, which it takes to be alike."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from lightning_hpu.emulator.runtime import core

_MOST_FILLED = 1 << 20  # elements

is_active = False
_collectives: list["Collective"] = []


class Launch(NamedTuple):
    operator: Any
    arguments: tuple[Any, ...]  # with meta tensors
    results: tuple[Any, ...]
    calls: int


class Collective(NamedTuple):
    name: str
    size: int  # of the whole tensor, in bytes
    ranks: int


def start() -> None:
    """For the rest of this process."""
    global is_active
    is_active = True
    core.use_shapes_only()


def is_unknown(tensor: Tensor) -> bool:
    """Whether its values follow from an operator that was skipped."""
    return bool(core.is_unknown(tensor))


@contextmanager
def uncounted() -> Iterator[None]:
    """Leave the operators within out of what `take` gives. Their memory counts."""
    before = core.count_launches(False)
    try:
        yield
    finally:
        core.count_launches(before)


def take() -> tuple[list[Launch], list[Collective]]:
    """What has run since the last call."""
    launches = []
    with torch._C.DisableTorchFunction(), _disable_current_modes():  # they cannot pass a list of tuples on
        taken = core.take_launches()
    for name, overload, *rest in taken:
        space, _, packet = name.partition("::")
        launches.append(Launch(getattr(getattr(getattr(torch.ops, space), packet), overload or "default"), *rest))
    collectives, _collectives[:] = _collectives[:], []
    return launches, collectives


def pretend(name: str, tensors: Sequence[Sequence[Tensor]], ranks: int, reduction: int | None) -> None:
    """A collective, given the host's aliases of its outputs and then of its inputs, if those are others."""
    outputs, inputs = tensors[0], tensors[-1]
    _collectives.append(Collective(name, max(sum(tensor.nbytes for tensor in part) for part in tensors), ranks))
    if any(tensor.is_floating_point() for tensor in outputs) or sum(map(Tensor.numel, outputs)) > _MOST_FILLED:
        return
    for output in outputs:
        if "gather" in name:
            output.view(-1).copy_(inputs[0].flatten().repeat(output.numel() // max(1, inputs[0].numel())))
        elif name == "allreduce_" and reduction == dist.ReduceOp.SUM.value:
            output.copy_(output * ranks)
