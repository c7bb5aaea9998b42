"""Clips gradients that may be sharded or whole, and on the card or offloaded."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_hpu._core.cards import CARD
from lightning_hpu._core.clipping import scale_for
from lightning_hpu._core.parallel.shards import local_part
from lightning_hpu._core.update import clipping


@torch.no_grad()
def clip_by_norm(
    optimizer: Optimizer,
    parameters: Iterable[Tensor],
    max_norm: float,
    norm_type: float,
    compiled: clipping.CompiledClipping,
) -> Tensor:
    """Clip by the norm over all ranks' shards, and return it. Compiled graphs take the gradients that suit them."""
    groups: dict[tuple[int, torch.device], list[Any]] = defaultdict(list)
    for parameter in parameters:
        if (gradient := parameter.grad) is not None and local_part(gradient).numel():
            groups[_copies(gradient), gradient.device].append(parameter)
    by_graph = {key for key, group in groups.items() if norm_type > 0 and clipping.suits(optimizer, group)}
    is_maximum, total = norm_type == math.inf, torch.zeros((), device=CARD)
    for key, group in groups.items():
        norm = (compiled.norm(group, norm_type) if key in by_graph else _norm(group, norm_type)).to(CARD)
        total = total.maximum(norm) if is_maximum else total + norm**norm_type / key[0]
    dist.all_reduce(total, dist.ReduceOp.MAX if is_maximum else dist.ReduceOp.SUM)
    total = total if is_maximum else total ** (1 / norm_type)
    scale = scale_for(total, max_norm)
    for key, group in groups.items():
        (compiled.multiply if key in by_graph else _multiply)(group, scale.to(key[1]))
    return total


def _norm(parameters: list[Any], norm_type: float) -> Tensor:
    norms = [torch.linalg.vector_norm(local_part(one.grad), norm_type, dtype=torch.float32) for one in parameters]
    total: Tensor = torch.linalg.vector_norm(torch.stack(norms), norm_type)
    return total


def _multiply(parameters: list[Any], factor: Tensor) -> None:
    for parameter in parameters:
        local_part(parameter.grad).mul_(factor)


def _copies(tensor: Tensor) -> int:
    """How many ranks hold the same numbers as this one."""
    if not isinstance(tensor, DTensor):
        return dist.get_world_size()
    splits = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return dist.get_world_size() // math.prod(size for size, placement in splits if not placement.is_replicate())
