"""Whole tensors from the shards of FSDP and ZeRO-3, and back. Every rank must make the same calls."""

import copy
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor


def gather_on_rank_zero(value: Any, gathered: dict[int, Tensor | None] | None = None) -> Any:
    """A copy of nested dicts and lists whose sharded tensors are whole CPU tensors on rank 0, and None elsewhere.

    The card holds one whole tensor at a time. A tensor that appears twice stays one tensor.
    """
    gathered = {} if gathered is None else gathered
    if isinstance(value, DTensor) or is_zero_partitioned(value):
        if id(value) not in gathered:
            gathered[id(value)] = _gather(value)
        return gathered[id(value)]
    if isinstance(value, dict):
        mapping = copy.copy(value)  # keeps the `_metadata` of a state dict
        for key, item in value.items():
            mapping[key] = gather_on_rank_zero(item, gathered)
        return mapping
    if type(value) in (list, tuple):
        return type(value)(gather_on_rank_zero(item, gathered) for item in value)
    return value


def _gather(tensor: Tensor) -> Tensor | None:
    if isinstance(tensor, DTensor):
        return _kept_on_rank_zero(tensor.detach().to(tensor.device_mesh.device_type).full_tensor())  # type: ignore[attr-defined]
    import deepspeed

    with deepspeed.zero.GatheredParameters(tensor):
        return _kept_on_rank_zero(tensor)


def _kept_on_rank_zero(whole: Tensor) -> Tensor | None:
    return whole.detach().to("cpu", copy=True) if dist.get_rank() == 0 else None


def is_zero_partitioned(value: Any) -> bool:
    """Such a parameter is empty except while its module runs."""
    return isinstance(value, Tensor) and hasattr(value, "ds_id")


def shard_like(whole: Tensor, target: DTensor) -> Tensor:
    """This rank's part of a tensor that every rank has, in host memory."""
    return distribute_tensor(whole.detach(), target.device_mesh, target.placements, src_data_rank=None).cpu()


def local_part(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
