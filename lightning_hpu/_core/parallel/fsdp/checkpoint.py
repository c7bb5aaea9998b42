"""Moves the weights and optimizer states of a checkpoint in and out of FSDP's shards."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from lightning.fabric.utilities.exceptions import MisconfigurationException
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_hpu._core import checkpoints
from lightning_hpu._core.archives import Archive
from lightning_hpu._core.checkpoints import PathLike
from lightning_hpu._core.parallel import shards
from lightning_hpu._core.parallel.wrapper import unwrap

if TYPE_CHECKING:  # `torch.distributed.checkpoint` is slow to import
    from lightning_hpu._core.parallel.fsdp.folder import Reader

_RESERVED = re.compile(r"model$|optimizer_[0-9]+")  # Lightning's names for a Trainer's state dicts in a folder


def save_folder(checkpoint: dict[str, Any], state: Mapping[str, Any], path: PathLike, storage_options: Any) -> None:
    """Save a checkpoint as a folder. `state` has the models and optimizers, under their names in the checkpoint."""
    from lightning_hpu._core.parallel.fsdp import folder

    owners = _owners(state, checkpoint)
    modules = [owner for owner in owners.values() if isinstance(owner, nn.Module)]
    names = {parameter: name for module in modules for name, parameter in module.named_parameters()}
    for key, owner in owners.items():
        if isinstance(owner, Optimizer):  # a folder has only strings for keys, and Lightning's FSDP uses these
            ids = [names.get(parameter, str(index)) for index, parameter in enumerate(_parameters(owner))]
            is_unique = len(set(ids)) == len(ids)
            checkpoint = checkpoint | {
                key: _with_ids(checkpoint[key], ids if is_unique else map(str, itertools.count()))
            }
    folder.write(checkpoint, owners, path, storage_options)


def with_folder_names(
    checkpoint: dict[str, Any], module: nn.Module, optimizers: Sequence[Optimizer]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a Trainer's checkpoint, and the owners of its state dicts, under the names of Lightning's folders."""
    if taken := [key for key in checkpoint if _RESERVED.match(str(key))]:
        raise MisconfigurationException(
            f"A sharded checkpoint needs the key `{taken[0]}` itself. Choose another in `on_save_checkpoint`."
        )
    checkpoint, state = dict(checkpoint), dict[str, Any](model=module)
    checkpoint["model"] = checkpoint.pop("state_dict")
    if checkpoint.get("optimizer_states"):
        checkpoint |= {f"optimizer_{number}": saved for number, saved in enumerate(checkpoint.pop("optimizer_states"))}
        state |= {f"optimizer_{number}": optimizer for number, optimizer in enumerate(optimizers)}
    return checkpoint, state


def load_folder(path: PathLike, state: Any, weights_only: bool | None) -> dict[str, Any]:
    """Read this rank's shards for what `state` holds. Other models and optimizers are left out."""
    if not (state and isinstance(state, dict)):
        raise ValueError(
            f"{path} is a sharded checkpoint, which loads only into the model that it fits:"
            ' `fabric.load(path, {"model": model})`. To get an ordinary file, run `fabric consolidate` on it.'
        )
    reader = _open(path, weights_only)
    wanted = {key: value for key, value in reader.checkpoint.items() if key in state or not reader.is_unread(value)}
    return reader.fill(wanted, _layouts((wanted[key], owner) for key, owner in _owners(state, wanted).items()))


def load_trainer_folder(
    path: PathLike, module: nn.Module | None, optimizers: Sequence[Optimizer], weights_only: bool | None
) -> dict[str, Any]:
    """Read a Trainer's checkpoint: whole weights if there is no module, and no optimizer state without optimizers."""
    reader = _open(path, weights_only)
    checkpoint = reader.checkpoint
    if "state_dict" not in checkpoint and "model" in checkpoint:
        checkpoint["state_dict"] = checkpoint.pop("model")
        if count := sum(bool(_RESERVED.match(str(key))) for key in checkpoint):
            checkpoint["optimizer_states"] = [checkpoint.pop(f"optimizer_{number}") for number in range(count)]
    if not optimizers:
        checkpoint.pop("optimizer_states", None)
    pairs = [] if module is None else [(checkpoint["state_dict"], module)]
    return reader.fill(
        checkpoint, _layouts([*pairs, *zip(checkpoint.get("optimizer_states", ()), optimizers, strict=False)])
    )


def archives(path: PathLike, ranks: int, weights_only: bool | None, *, optimizers: bool) -> list[Archive]:
    """List the items in a folder's shards, each with the one of so many ranks that is to check it."""
    from lightning_hpu._core.parallel.fsdp import folder

    return folder.archives(path, ranks, weights_only, lambda name: optimizers or not name.startswith("optimizer_"))


def split(saved: dict[str, Any], optimizer: Optimizer) -> dict[str, Any]:
    """Copy an optimizer's state dict, with this rank's part of each whole tensor that the optimizer keeps sharded."""
    saved = _with_ids(checkpoints.map_tensors(saved, lambda tensor: tensor), itertools.count())
    for container, key, shard in _like_shards(saved, optimizer):
        if not isinstance(container[key], DTensor):
            container[key] = shards.split_like(container[key], shard).cpu()
    return saved


def _open(path: PathLike, weights_only: bool | None) -> "Reader":
    from lightning_hpu._core.parallel.fsdp.folder import Reader

    return Reader(path, weights_only)


def _owners(state: Mapping[str, Any], checkpoint: Mapping[str, Any]) -> dict[str, nn.Module | Optimizer]:
    """Pick the models and optimizers of which the checkpoint has a state dict."""
    found = {
        key: owner for key, owner in state.items() if key in checkpoint and isinstance(owner, nn.Module | Optimizer)
    }
    return {key: unwrap(owner) if isinstance(owner, nn.Module) else owner for key, owner in found.items()}


def _layouts(pairs: Iterable[tuple[dict[str, Any], nn.Module | Optimizer]]) -> dict[Tensor, Tensor]:
    """Map the tensors of some state dicts to the shards of their owners that are laid out alike."""
    return {container[key]: shard for pair in pairs for container, key, shard in _like_shards(*pair)}


def _like_shards(saved: dict[str, Any], owner: nn.Module | Optimizer) -> Iterator[tuple[dict[str, Any], str, Any]]:
    """Find each saved tensor that has the shape of its sharded weight: its container, its key, and that weight."""
    if isinstance(owner, nn.Module):
        places = [(saved, key, weight) for key, weight in owner.state_dict().items()]
    else:
        states = [saved.get("state", {}).get(name, {}) for name in _ids(saved)]
        places = [(state, key, p) for state, p in zip(states, _parameters(owner), strict=False) for key in state]
    for container, key, weight in places:
        value = container.get(key)
        if isinstance(weight, DTensor) and isinstance(value, Tensor) and value.shape == weight.shape:
            yield container, key, weight.detach()


def _parameters(optimizer: Optimizer) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _ids(saved: dict[str, Any]) -> list[Any]:
    """List the keys by which an optimizer's state dict knows the parameters, in their order."""
    return [name for group in saved.get("param_groups", ()) for name in group["params"]]


def _with_ids(saved: dict[str, Any], ids: Iterable[Any]) -> dict[str, Any]:
    """Copy an optimizer's state dict with other keys for the parameters. An optimizer goes by their order alone."""
    if not {"state", "param_groups"} <= saved.keys():
        return saved
    new = dict(zip(_ids(saved), ids, strict=False))
    groups = [group | {"params": [new.get(old, old) for old in group["params"]]} for group in saved["param_groups"]]
    return saved | {
        "state": {new.get(old, old): state for old, state in saved["state"].items()},
        "param_groups": groups,
    }
