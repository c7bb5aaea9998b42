"""Clips gradients that may be sharded or whole, and on the card or offloaded."""

import math
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_hpu._core.cards import CARD
from lightning_hpu._core.clipping import scale_for
from lightning_hpu._core.parallel.shards import local_part


@torch.no_grad()
def clip_by_norm(parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2.0) -> Tensor:
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    norm = _total_norm([gradient for gradient in gradients if local_part(gradient).numel()], norm_type)
    scale = scale_for(norm, max_norm)
    scales = {device: scale.to(device) for device in {gradient.device for gradient in gradients}}
    for gradient in gradients:
        local_part(gradient).mul_(scales[gradient.device])
    return norm


def _total_norm(gradients: list[Tensor], norm_type: float) -> Tensor:
    is_maximum = norm_type == math.inf
    total = torch.zeros((), device=CARD)
    for gradient in gradients:
        norm = torch.linalg.vector_norm(local_part(gradient), norm_type, dtype=torch.float32)
        total = total.maximum(norm.to(CARD)) if is_maximum else total + norm**norm_type / _copies(gradient)
    dist.all_reduce(total, dist.ReduceOp.MAX if is_maximum else dist.ReduceOp.SUM)
    return total if is_maximum else total ** (1 / norm_type)


def _copies(tensor: Tensor) -> int:
    """How many ranks hold the same numbers as this one."""
    if not isinstance(tensor, DTensor):
        return dist.get_world_size()
    splits = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return dist.get_world_size() // math.prod(size for size, placement in splits if not placement.is_replicate())
