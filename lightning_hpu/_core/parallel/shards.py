"""Whole tensors from the shards of FSDP and ZeRO-3, and back. Every rank must make the same calls."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial, distribute_tensor

from lightning_hpu._core import torch_internals
from lightning_hpu._core.checkpoints import map_tensors
from lightning_hpu._core.parallel.zero import _internals as deepspeed_internals

_CHUNK = 1 << 24  # elements; it bounds the temporaries of `take_changes`


def is_zero_partitioned(value: Any) -> bool:
    """Say whether ZeRO 3 has partitioned this parameter, which is then empty except while its module runs."""
    return isinstance(value, Tensor) and hasattr(value, "ds_id")


def is_sharded(value: Any) -> bool:
    return isinstance(value, DTensor) or is_zero_partitioned(value)


def local_part(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def whole(tensor: Tensor) -> Tensor:
    """Return the whole tensor on every rank. One that is not sharded is returned as it is."""
    if isinstance(tensor, DTensor):
        on_card: Any = tensor.to(tensor.device_mesh.device_type)
        return _without_averages(on_card).full_tensor()
    if not is_zero_partitioned(tensor):
        return tensor
    import deepspeed

    with deepspeed.zero.GatheredParameters(tensor):
        return tensor.detach().clone()


def _without_averages(tensor: DTensor) -> DTensor:
    """Turn an average over the ranks that is still to be taken into a sum, which is all that HCCL offers."""
    mesh, placements, local = tensor.device_mesh, list(tensor.placements), tensor.to_local()
    if Partial("avg") not in placements:
        return tensor
    for dim, placement in enumerate(placements):
        if placement == Partial("avg"):
            placements[dim], local = Partial("sum"), local / mesh.size(dim)
    return DTensor.from_local(local, mesh, placements, shape=tensor.shape, stride=tensor.stride())


def gather_on_rank_zero(value: Any) -> Any:
    """Copy nested containers, with each sharded tensor whole on the CPU on rank 0, and None elsewhere.

    The card holds one whole tensor at a time.
    """
    return map_tensors(value, _gather_on_rank_zero)


@torch.no_grad()
def _gather_on_rank_zero(tensor: Tensor) -> Tensor | None:
    if not is_sharded(tensor):
        return tensor
    values = whole(tensor)
    return values.to("cpu", copy=True) if dist.get_rank() == 0 else None


def split_like(values: Tensor, target: DTensor) -> Tensor:
    """Return this rank's part of a tensor that every rank has."""
    return distribute_tensor(values.detach(), target.device_mesh, target.placements, src_data_rank=None)


@torch.no_grad()
def assign(target: Tensor, values: Tensor) -> None:
    """Give a tensor, sharded or not, whole values that every rank has."""
    if isinstance(target, DTensor):
        target.to_local().copy_(local_part(split_like(values, target)))
    elif is_zero_partitioned(target):
        import deepspeed

        with deepspeed.zero.GatheredParameters(target, modifier_rank=0):
            if dist.get_rank() == 0:
                target.data.copy_(values.contiguous())  # this also joins a weight that DeepSpeed reads lazily
    else:
        target.copy_(values)


def take_changes(exact: Tensor, copy: Tensor) -> None:
    """Write into `exact` the values that were edited in `copy`, which was made from it, perhaps in 16 bits."""
    for kept, edited in zip(exact.view(-1).split(_CHUNK), copy.reshape(-1).split(_CHUNK), strict=True):
        edited = edited.to(kept.device)
        if edited.dtype != kept.dtype:
            edited = torch.where(edited == kept.to(edited.dtype), kept, edited.to(kept.dtype))
        kept.copy_(edited)


def accept_whole_weights(module: nn.Module) -> None:
    """Have `load_state_dict` fill the module's shards from ordinary tensors."""
    for owner in module.modules():
        has_shards = any(map(is_sharded, owner.parameters(recurse=False)))
        if has_shards and not torch_internals.has_load_hook(owner, _load_whole_weights):
            owner.register_load_state_dict_pre_hook(_load_whole_weights)


def _load_whole_weights(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        saved = state.get(prefix + name)
        if saved is None or not is_sharded(parameter) or deepspeed_internals.is_held_gathered(parameter):
            continue
        if not is_sharded(saved) and tuple(saved.shape) != (0,):
            shape = deepspeed_internals.whole_shape(parameter)
            if saved.shape != shape:
                raise RuntimeError(f"{prefix + name} is {saved.shape} in the checkpoint, but {shape} in the model.")
            assign(parameter, saved)
        elif isinstance(saved, DTensor):
            continue
        state[prefix + name] = parameter.detach()  # so that the stock loading changes nothing more
