"""Collectives that are exact on HCCL, which has no average and rounds whole numbers above 2**24."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

BACKEND = "hccl"

_LOCALLY = {"SUM": torch.sum, "MAX": torch.amax, "MIN": torch.amin, "PRODUCT": torch.prod}


def barrier() -> None:
    if dist.is_initialized():
        dist.barrier(device_ids=[0])


def all_reduce(tensor: Tensor, device: torch.device, group: Any, reduce_op: Any) -> Tensor:
    """Reduce in place, unless the mean of whole numbers is asked for. The group serves `device`."""
    if not isinstance(tensor, Tensor) or not dist.is_initialized():
        return tensor
    name = _op_name(reduce_op)
    op = "SUM" if name in ("MEAN", "AVG") else name
    size = dist.get_world_size(group)
    if tensor.is_floating_point() or tensor.is_complex() or op not in _LOCALLY:
        value = tensor.to(device)
        dist.all_reduce(value, getattr(dist.ReduceOp, op), group)
    else:
        value = _LOCALLY[op](_gather_on_host(tensor, device, group), 0).to(tensor.dtype)  # type: ignore[operator]
    if op != name:
        value = value.div_(size) if value.is_floating_point() else value / size
    return tensor.copy_(value) if value.dtype == tensor.dtype else value.to(tensor.device)


def _gather_on_host(numbers: Tensor, device: torch.device, group: Any) -> Tensor:
    """Gather whole numbers in halves and join them on the host, since a card computes them in 32 bits."""
    halves = numbers.cpu().long().flatten().contiguous().view(torch.int32).to(device)
    gathered = [torch.empty_like(halves) for _ in range(dist.get_world_size(group))]
    dist.all_gather(gathered, halves, group)
    return torch.cat(gathered).cpu().view(torch.int64).view(len(gathered), *numbers.shape)


def _op_name(op: Any) -> str:
    if op is None:
        return "SUM"
    return op.upper() if isinstance(op, str) else str(getattr(op, "op", op).name)
