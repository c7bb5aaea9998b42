"""Keeps a tensor equal along each dimension of a mesh over which it is not split."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from lightning_hpu._core import torch_internals
from lightning_hpu._core.cards import CARD
from lightning_hpu._core.parallel.fsdp.guard import GradientShard
from lightning_hpu._core.parallel.shards import local_part

_BUCKET_BYTES = 128 << 20
_TOLERANCE = 0.1  # of a norm; the summands of one gradient differ by about their own size


def is_split(tensor: Tensor, group: dist.ProcessGroup) -> bool:
    """Say whether the ranks of this group hold different parts of the tensor."""
    return isinstance(tensor, DTensor) and _is_split(tensor.device_mesh, tuple(tensor.placements), group)


@cache
def _is_split(mesh: DeviceMesh, placements: tuple[Any, ...], group: dist.ProcessGroup) -> bool:
    # By ranks and not by names, since a library may make a mesh of its own.
    others = set(dist.get_process_group_ranks(group)) - {dist.get_rank()}
    dims = (dim for dim, placement in enumerate(placements) if not placement.is_replicate())
    return any(others.intersection(dist.get_process_group_ranks(mesh.get_group(dim))) for dim in dims)


@torch.no_grad()
def make_equal(tensors: list[Tensor], mesh: DeviceMesh) -> None:
    """Give every copy of a shard the values of the first."""
    for group in _groups(mesh):
        for tensor in tensors:
            if isinstance(tensor, DTensor) and not is_split(tensor, group) and (local := tensor.to_local()).numel():
                dist.broadcast(values := local.to(CARD).contiguous(), group=group, group_src=0)
                local.copy_(values)


@torch.no_grad()
def average_gradients(parameters: Iterable[Any], mesh: DeviceMesh) -> None:
    """Average each gradient over the copies of its weight. Averaging it again changes nothing.

    Within a tensor-parallel group the gradients should be equal already. But any difference would add up for ever.
    """
    trained = [parameter for parameter in parameters if parameter.grad is not None]
    for parameter in trained:
        _lay_out_as_weight(parameter)
    for group in _groups(mesh):
        for bucket in _buckets(local_part(one.grad) for one in trained if not is_split(one, group)):
            flat = torch.cat([gradient.flatten() for gradient in bucket]).to(CARD)
            dist.all_reduce(flat.div_(dist.get_world_size(group)), group=group)  # HCCL has no average
            parts = flat.to(bucket[0].device).split([gradient.numel() for gradient in bucket])
            torch_internals.foreach_copy_(bucket, list(map(Tensor.view_as, parts, bucket)))


@torch.no_grad()
def unequal_gradients(parameters: Mapping[str, Any], group: dist.ProcessGroup) -> list[str]:
    """Name the weights of which the group's ranks hold copies, but whose gradients differ by more than rounding."""
    gradients = {}
    for name, parameter in parameters.items():
        if parameter.grad is not None and not is_split(parameter, group):
            _lay_out_as_weight(parameter)
            gradients[name] = local_part(parameter.grad)
    measures = []
    for gradient in gradients.values():
        dist.broadcast(first := gradient.to(CARD, torch.float32, copy=True).contiguous(), group=group, group_src=0)
        measures.append((first - gradient.to(CARD)).norm() - _TOLERANCE * first.norm())
    if not measures:
        return []
    dist.all_reduce(excess := torch.stack(measures), dist.ReduceOp.MAX, group)
    return [name for name, amount in zip(gradients, excess.tolist(), strict=True) if amount > 0]


def _lay_out_as_weight(parameter: Any) -> None:
    """Add up a gradient of which each rank has a summand, as a norm's is under sequence parallelism."""
    if isinstance(parameter.grad, DTensor):
        if parameter.grad.placements != parameter.placements:
            parameter.grad = parameter.grad.redistribute(placements=parameter.placements)
        parameter.grad.__class__ = GradientShard


def _groups(mesh: DeviceMesh) -> list[dist.ProcessGroup]:
    return [mesh.get_group(dim) for dim in range(mesh.ndim) if mesh.size(dim) > 1]


def _buckets(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """Group tensors of one kind into lists of a limited size, each for one collective."""
    kinds = defaultdict(list)
    for tensor in filter(Tensor.numel, tensors):
        kinds[tensor.dtype, tensor.device].append(tensor)
    for same in kinds.values():
        bucket, size = list[Tensor](), 0
        for tensor in same:
            if bucket and size + tensor.nbytes > _BUCKET_BYTES:
                yield bucket
                bucket, size = [], 0
            bucket.append(tensor)
            size += tensor.nbytes
        yield bucket
