"""Whole tensors from the shards of FSDP and ZeRO-3, and back. Every rank must make the same calls."""

from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from lightning_hpu._core.checkpoints import map_tensors


def gather_on_rank_zero(value: Any) -> Any:
    """A copy of nested containers whose sharded tensors are whole CPU tensors on rank 0, and None elsewhere.

    The card holds one whole tensor at a time.
    """
    return map_tensors(value, _gather)


def _gather(tensor: Tensor) -> Tensor | None:
    if isinstance(tensor, DTensor):
        return _kept_on_rank_zero(tensor.detach().to(tensor.device_mesh.device_type).full_tensor())  # type: ignore[attr-defined]
    if not is_zero_partitioned(tensor):
        return tensor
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
