"""Moves an ordinary checkpoint's weights and optimizer state in and out of FSDP's shards.

A sharded checkpoint is a folder of `torch.distributed.checkpoint`. Its `meta.pt` is the ordinary checkpoint, with
tensors on the meta device in place of the sharded ones.
"""

import copy
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_hpu.strategies.shards import shard_like

META = "meta.pt"


def write_shards(checkpoint: dict[str, Any], module: nn.Module, optimizers: Sequence[Optimizer], folder: Path) -> Any:
    """Return what is left for `meta.pt`."""
    from torch.distributed.checkpoint import save

    checkpoint = _with_own_containers(checkpoint)
    sharded = {}
    for name, container, key, _ in _entries(checkpoint, module, optimizers):
        if isinstance(tensor := container[key], DTensor):
            sharded[name] = tensor
            container[key] = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    save(sharded, checkpoint_id=folder)
    return checkpoint


def read_shards(checkpoint: dict[str, Any], module: nn.Module, optimizers: Sequence[Optimizer], folder: Path) -> None:
    """Each rank reads its part, however many ranks wrote them."""
    from torch.distributed.checkpoint import load

    sharded = {}
    for name, container, key, target in _entries(checkpoint, module, optimizers):
        if container[key].is_meta:
            container[key] = sharded[name] = torch.empty_like(target, dtype=container[key].dtype).cpu()
    load(sharded, checkpoint_id=folder)


def split(checkpoint: Mapping[str, Any], module: nn.Module | None, optimizers: Sequence[Optimizer]) -> dict[str, Any]:
    """A copy with this rank's part of each whole tensor that the module or the optimizers keep sharded."""
    checkpoint = _with_own_containers(checkpoint)
    for _, container, key, target in _entries(checkpoint, module, optimizers):
        if isinstance(target, DTensor) and not isinstance(container[key], DTensor):
            container[key] = shard_like(container[key], target)
    return checkpoint


def _entries(
    checkpoint: dict[str, Any], module: nn.Module | None, optimizers: Sequence[Optimizer]
) -> Iterator[tuple[str, dict[str, Any], str, Tensor]]:
    """Each saved tensor that is laid out like one of the model's: its name, where it is, and the model's."""
    weights = checkpoint["state_dict"]
    for key, target in (module.state_dict() if module is not None else {}).items():
        if _has_shape_of(weights.get(key), target):
            yield f"state_dict.{key}", weights, key, target
    for number, (saved, optimizer) in enumerate(zip(checkpoint.get("optimizer_states", ()), optimizers, strict=False)):
        parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
        for index, parameter in enumerate(parameters):
            state = saved["state"].get(index, {})
            for key, value in state.items():
                if _has_shape_of(value, parameter):
                    yield f"optimizer_{number}.{index}.{key}", state, key, parameter.detach()


def _has_shape_of(value: Any, target: Any) -> bool:
    return isinstance(value, Tensor) and isinstance(target, Tensor) and value.shape == target.shape


def _with_own_containers(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """An optimizer's state dict holds its live dicts, which must not be written to."""
    copied = {**checkpoint, "state_dict": copy.copy(checkpoint["state_dict"])}
    if "optimizer_states" in checkpoint:
        copied["optimizer_states"] = [
            {**saved, "state": {index: dict(state) for index, state in saved["state"].items()}}
            for saved in checkpoint["optimizer_states"]
        ]
    return copied
