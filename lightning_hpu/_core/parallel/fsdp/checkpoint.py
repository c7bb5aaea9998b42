"""Moves an ordinary checkpoint's weights and optimizer state in and out of FSDP's shards.

A sharded checkpoint is a folder of `torch.distributed.checkpoint`. Its `meta.pt` is the ordinary checkpoint, with
tensors on the meta device in place of the sharded ones.
"""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_hpu._core import checkpoints
from lightning_hpu._core.checkpoints import PathLike
from lightning_hpu._core.parallel import shards
from lightning_hpu._core.parallel.folders import new_folder

_META = "meta.pt"


class Part(NamedTuple):
    """A state dict within a checkpoint, with its owner. The functions below write into `state`."""

    name: str
    state: dict[str, Any]
    owner: nn.Module | Optimizer


def copy_containers(checkpoint: Any) -> Any:
    """An optimizer's state dict holds its live dicts, which must not be written to."""
    return checkpoints.map_tensors(checkpoint, lambda tensor: tensor)


def save_folder(checkpoint: dict[str, Any], parts: Iterable[Part], path: PathLike, storage_options: Any) -> None:
    from torch.distributed.checkpoint import save

    with new_folder(path, storage_options, marker=_META) as folder:
        sharded = {}
        for name, container, key, _ in _entries(parts):
            if isinstance(tensor := container[key], DTensor):
                sharded[name] = tensor
                container[key] = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        save(sharded, checkpoint_id=folder)
        rest = shards.gather_on_rank_zero(checkpoint)
        if dist.get_rank() == 0:
            checkpoints.save(rest, folder / _META)


def meta_file(folder: PathLike) -> Path:
    path = Path(folder, _META)
    if not path.is_file():
        raise FileNotFoundError(f"{folder} has no {_META}, so it is no checkpoint of FSDP.")
    return path


def read_shards(parts: Iterable[Part], folder: PathLike) -> None:
    """Fill in the tensors that `meta.pt` lacks. Each rank reads its part, however many ranks wrote them."""
    from torch.distributed.checkpoint import load

    sharded = {}
    for name, container, key, target in _entries(parts):
        if container[key].is_meta:
            container[key] = sharded[name] = torch.empty_like(target, dtype=container[key].dtype).cpu()
    load(sharded, checkpoint_id=folder)


def read_weights(folder: PathLike, load: Callable[[Path], dict[str, Any]]) -> dict[str, Any]:
    """A Trainer's checkpoint with whole weights and no optimizer state, in one process. `load` reads `meta.pt`."""
    from torch.distributed import checkpoint as distributed_checkpoint

    checkpoint = load(meta_file(folder))
    checkpoint.pop("optimizer_states", None)
    weights, missing = checkpoint["state_dict"], {}
    for key, value in weights.items():
        if isinstance(value, Tensor) and value.is_meta:
            weights[key] = missing[f"state_dict.{key}"] = torch.empty_like(value, device="cpu")
    distributed_checkpoint.load(missing, checkpoint_id=folder, no_dist=True)
    return checkpoint


def split(state: dict[str, Any], owner: Optimizer) -> dict[str, Any]:
    """A copy of an optimizer's state dict, with this rank's part of each whole tensor that it keeps sharded."""
    state = copy_containers(state)
    for _, container, key, target in _entries([Part("", state, owner)]):
        if isinstance(target, DTensor) and not isinstance(container[key], DTensor):
            container[key] = shards.split_like(container[key], target).cpu()
    return state


def _entries(parts: Iterable[Part]) -> Iterator[tuple[str, dict[str, Any], str, Tensor]]:
    """Each saved tensor that is laid out like one of the model's: its name, where it is, and the model's."""
    for name, saved, owner in parts:
        if isinstance(owner, nn.Module):
            for key, target in owner.state_dict().items():
                if _has_shape_of(saved.get(key), target):
                    yield f"{name}.{key}", saved, key, target
            continue
        parameters = (parameter for group in owner.param_groups for parameter in group["params"])
        for index, parameter in enumerate(parameters):
            state = saved.get("state", {}).get(index, {})
            for key, value in state.items():
                if _has_shape_of(value, parameter):
                    yield f"{name}.{index}.{key}", state, key, parameter.detach()


def _has_shape_of(value: Any, target: Any) -> bool:
    return isinstance(value, Tensor) and isinstance(target, Tensor) and value.shape == target.shape
