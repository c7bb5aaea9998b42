"""Checkpoint files that open anywhere, and that a kill cannot leave half written.

In lazy mode the bridge replaces `torch.save` with one that unties weights and writes files that `weights_only=True`
refuses elsewhere, and `torch.load` with one that trusts every file. The originals are still in `torch.serialization`.
"""

import copy
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import fsspec
import torch
from fsspec.implementations.local import LocalFileSystem
from torch import Tensor, nn

from lightning_hpu._core import atomic, bridge

PathLike = str | Path


def save(checkpoint: dict[str, Any], path: PathLike) -> None:
    checkpoint = map_tensors(checkpoint, _to_cpu)
    if not _is_url(path):
        _save_locally(checkpoint, Path(path).expanduser())
        return
    filesystem, location = fsspec.url_to_fs(str(path))
    if isinstance(filesystem, LocalFileSystem):
        _save_locally(checkpoint, Path(location))
        return
    filesystem.makedirs(os.path.dirname(location), exist_ok=True)
    with filesystem.transaction, filesystem.open(location, "wb") as file:
        torch.serialization.save(checkpoint, file)


def load(path: PathLike, map_location: Any, weights_only: bool | None) -> dict[str, Any]:
    if os.path.isdir(os.path.expanduser(path)):
        raise IsADirectoryError(
            f"{path} is a folder, but this strategy loads a single file. Load a sharded checkpoint under the strategy"
            ' that wrote it ("hpu_fsdp" or "hpu_deepspeed"), or make one file of it: for FSDP with `python -m'
            f" lightning.pytorch.utilities.consolidate_checkpoint {path}`, and for DeepSpeed's weights with"
            " `convert_zero_checkpoint_to_fp32_state_dict`."
        )
    with fsspec.open(str(path), "rb", expand=False) if _is_url(path) else Path(path).expanduser().open("rb") as file:
        checkpoint: dict[str, Any] = torch.serialization.load(file, map_location, weights_only=weights_only)
    return checkpoint


def load_as_in_eager_mode(stock: Callable[..., Any], path: Any, *args: Any, **options: Any) -> Any:
    """Call Lightning's reader with stock PyTorch's meaning of `weights_only=None`, by which a file runs no code.

    For an address on the web, Lightning makes that choice itself.
    """
    if options.get("weights_only", False) is None and bridge.is_loaded() and bridge.is_lazy():
        is_trusted = os.environ.get("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD") in ("1", "y", "yes", "true")
        if not is_trusted and not str(path).startswith("http"):
            options["weights_only"] = True
    return stock(path, *args, **options)


def _is_url(path: PathLike) -> bool:
    """fsspec would also read the folder name `a::b` as a chain of two URLs."""
    return "://" in str(path)


def keep_ties(state: dict[str, Any], module: nn.Module) -> dict[str, Any]:
    """Make the tied weights in a module's state dict one object, so that they stay tied on their way to the CPU."""
    first: dict[int, Any] = {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        if name in state:
            state[name] = first.setdefault(id(parameter), state[name])
    return state


def _save_locally(checkpoint: dict[str, Any], path: Path) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"The checkpoint {path} cannot be written, since a folder has that name.")
    try:
        with atomic.replacing(path) as partial, partial.open("wb") as file:
            torch.serialization.save(checkpoint, file)
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # torch's writer fails again as it closes
        if not isinstance(cause, OSError):
            raise
        raise OSError(cause.errno, f"The checkpoint {path} cannot be written: {cause.strerror or cause}") from None


def _to_cpu(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_meta else tensor.detach().cpu().as_subclass(Tensor)


def map_tensors(value: Any, convert: Callable[[Tensor], Any], converted: dict[int, Any] | None = None) -> Any:
    """A copy of nested containers with each tensor converted. A tensor that appears twice stays one tensor."""
    converted = {} if converted is None else converted
    if isinstance(value, Tensor):
        if id(value) not in converted:
            converted[id(value)] = convert(value)
        return converted[id(value)]
    if isinstance(value, dict):
        mapping = copy.copy(value)  # keeps the `_metadata` of a state dict
        for key, item in value.items():
            mapping[key] = map_tensors(item, convert, converted)
        return mapping
    if type(value) in (list, tuple):
        return type(value)(map_tensors(item, convert, converted) for item in value)
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(map_tensors(item, convert, converted) for item in value)
    return value
