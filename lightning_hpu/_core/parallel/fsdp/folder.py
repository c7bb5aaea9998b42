"""Writes and reads sharded checkpoints in the layout of Lightning's FSDP strategies, which its tools consolidate.

Models and optimizers are entries of `torch.distributed.checkpoint`, of which each rank writes and reads its own part.
All else is in `meta.pt`. The folder's pickles are read as those of a file are, so by default none of them runs code.
"""

import dataclasses
import io
import pickle
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import checkpoint as dcp
from torch.distributed.tensor import DTensor

from lightning_hpu._core import checkpoints
from lightning_hpu._core.archives import Archive
from lightning_hpu._core.checkpoints import PathLike
from lightning_hpu._core.parallel import shards
from lightning_hpu._core.parallel.folders import FSDP_REST, new_folder
from lightning_hpu._core.parallel.fsdp import _internals
from lightning_hpu._core.torch_internals import tree_leaves

_INDEX = ".metadata"
_VERSIONS = "versions of modules"  # in the index, since `torch.distributed.checkpoint` drops those of a state dict

_Path = tuple[str | int, ...]


def write(checkpoint: dict[str, Any], spread: Iterable[str], path: PathLike, storage_options: Any) -> None:
    """Save a checkpoint from every rank. Of the entries named in `spread`, each rank writes its own shards."""
    entries = {name: checkpoint[name] for name in spread}
    with new_folder(path, storage_options, marker=FSDP_REST) as folder:
        items, paths = {}, {}
        for place, value in (item for name, entry in entries.items() for item in _items(entry, (name,))):
            name = ".".join(map(str, place))
            paths[name] = place
            if isinstance(value, DTensor):
                items[name] = value
                continue
            value = shards.gather_on_rank_zero(value)
            if dist.get_rank() == 0:  # the ranks' buffers may differ, and a file has rank 0's too
                items[name] = checkpoints.map_tensors(value, lambda tensor: tensor.detach().cpu())
        versions = {name: _internals.module_versions(entry) for name, entry in entries.items()}
        dcp.save(items, checkpoint_id=folder, planner=_SavePlanner({**paths, _VERSIONS: versions}))
        rest = shards.gather_on_rank_zero({name: value for name, value in checkpoint.items() if name not in entries})
        if dist.get_rank() == 0:
            checkpoints.save(rest, folder / FSDP_REST)


def _items(value: Any, place: _Path) -> Iterator[tuple[_Path, Any]]:
    """Take containers apart down to their tensors, as far as Lightning's tools can put them together again.

    PyTorch's own way would lose empty dicts, and turn numbers that are keys into strings.
    """
    has_names = isinstance(value, dict) and all(isinstance(key, str) for key in value)
    if (has_names or type(value) is list) and any(isinstance(leaf, Tensor) for leaf in tree_leaves(value)):
        for key, item in value.items() if has_names else enumerate(value):
            yield from _items(item, (*place, key))
    else:
        yield place, value


class _SavePlanner(dcp.DefaultSavePlanner):
    """Saves items that are flat already, and notes in the index where each belongs."""

    def __init__(self, places: dict[str, Any]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._places = places

    def create_global_plan(self, all_plans: list[dcp.SavePlan]) -> tuple[list[dcp.SavePlan], dcp.Metadata]:
        plans, index = super().create_global_plan(all_plans)
        return plans, dataclasses.replace(index, planner_data=self._places)


def archives(folder: PathLike, ranks: int, weights_only: bool | None, is_read: Callable[[str], bool]) -> list[Archive]:
    """List the stored items. On as many ranks as wrote them, each is owned by its writer. Else the ranks take turns."""
    try:
        index = _read_index(Path(folder), weights_only)
        items = [
            (place.relative_path, (place.offset, place.length))
            for item, place in index.storage_data.items()
            if is_read(item.fqn) or isinstance(index.state_dict_metadata[item.fqn], dcp.BytesStorageMetadata)
        ]
        writers = {name: int(name.split("_")[2]) for name, _ in items}  # as in `__7_0.distcp`
    except Exception as error:  # a damaged pickle raises errors of many kinds
        raise ValueError(f"{Path(folder, _INDEX)} is missing or damaged") from error
    is_as_written = len(set(writers.values())) == ranks
    return [
        Archive(Path(folder, name), writers[name] if is_as_written else turn, span)
        for turn, (name, span) in enumerate(items)
    ]


def _read_index(folder: Path, weights_only: bool | None) -> Any:
    with (folder / _INDEX).open("rb") as file:
        return (pickle.Unpickler if weights_only is False else _IndexUnpickler)(file).load()


class Reader:
    """Opens a folder in this process alone. `checkpoint` has placeholders for the stored tensors until `fill`."""

    def __init__(self, folder: PathLike, weights_only: bool | None) -> None:
        for name in (FSDP_REST, _INDEX):
            if not Path(folder, name).is_file():
                raise FileNotFoundError(f"{folder} has no {name}, so it is no checkpoint of FSDP.")
        self._folder, self._weights_only = Path(folder), weights_only
        self._index = _read_index(self._folder, weights_only)
        self._names: dict[Tensor, str] = {}  # of each placeholder
        rest = torch.serialization.load(self._folder / FSDP_REST, "cpu", weights_only=weights_only, mmap=True)
        self._names |= _placeholders_of_release_0_1(rest, self._index.state_dict_metadata)
        self.checkpoint: dict[str, Any] = (self._outline() if not self._names else {}) | rest

    def is_unread(self, value: Any) -> bool:
        """Whether an entry of `checkpoint` holds placeholders."""
        return any(isinstance(leaf, Tensor) and leaf in self._names for leaf in tree_leaves(value))

    def fill(self, checkpoint: dict[str, Any], layouts: Mapping[Tensor, Tensor]) -> dict[str, Any]:
        """Return a copy with values on the host for the placeholders, each sharded like its entry in `layouts`."""
        items: dict[str, Tensor] = {}

        def allocate(tensor: Tensor) -> Tensor:
            if tensor not in self._names:
                return tensor
            layout = layouts.get(tensor)
            empty = torch.empty_like(tensor, device="cpu") if layout is None else torch.empty_like(layout).cpu()
            return items.setdefault(self._names[tensor], empty.to(tensor.dtype))

        filled: dict[str, Any] = checkpoints.map_tensors(checkpoint, allocate)
        self._read(items)
        return filled

    def _outline(self) -> dict[str, Any]:
        """Put the entries of `torch.distributed.checkpoint` together, with placeholders for their tensors."""
        stored, places = self._index.state_dict_metadata, self._index.planner_data or {}
        items: dict[str, Any] = {name: None for name in stored if isinstance(stored[name], dcp.BytesStorageMetadata)}
        self._read(items)
        for name in stored.keys() - items.keys():
            items[name] = torch.empty(stored[name].size, dtype=stored[name].properties.dtype, device="meta")
            self._names[items[name]] = name
        entries: dict[str, Any] = _internals.unflatten({name: items[name] for name in places if name in items}, places)
        for name, versions in places.get(_VERSIONS, {}).items():
            if versions is not None:
                entries[name] = _internals.with_module_versions(entries[name], versions)
        return entries

    def _read(self, items: dict[str, Any]) -> None:
        """Read the named items in place. `dcp.load` would unpickle the index again, and trust it."""
        storage, planner = dcp.FileSystemReader(self._folder), _LoadPlanner(self._weights_only)
        storage.set_up_storage_reader(self._index, True)
        planner.set_up_planner(items, self._index)
        storage.read_data(planner.create_local_plan(), planner).wait()


class _LoadPlanner(dcp.DefaultLoadPlanner):
    """Reads the items that are no tensors as `weights_only` says. PyTorch's own planner trusts them."""

    def __init__(self, weights_only: bool | None) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._weights_only = weights_only

    def load_bytes(self, read_item: dcp.ReadItem, value: io.BytesIO) -> None:
        item = torch.serialization.load(value, "cpu", weights_only=self._weights_only)
        self.state_dict[read_item.dest_index.fqn] = item


class _IndexUnpickler(pickle.Unpickler):
    """Builds only the plain records of which an index consists."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "pathlib" and name == "PosixPath":
            return PurePosixPath
        records = [
            kind for kind in vars(dcp.metadata).values() if getattr(kind, "__module__", "") == dcp.Metadata.__module__
        ]
        for known in (*records, *_internals.index_parts(), torch.Size, OrderedDict):
            if (module, name) == (known.__module__, known.__name__):
                return known
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        raise pickle.UnpicklingError(
            f"The {_INDEX} of this checkpoint names `{module}.{name}`, and loading it could run any code. If you trust"
            " its source, pass `weights_only=False`."
        )


def _placeholders_of_release_0_1(rest: dict[str, Any], stored: Mapping[str, Any]) -> dict[Tensor, str]:
    """Name the placeholders that release 0.1.0 left in `meta.pt`, which was the whole checkpoint otherwise."""
    optimizers = {f"optimizer_{number}": state for number, state in enumerate(rest.get("optimizer_states", ()))}
    found: dict[str, Any] = {}
    for name, entry in (rest | optimizers).items():
        if isinstance(entry, dict):
            states = entry["state"] if "param_groups" in entry and "state" in entry else {}
            found |= {f"{name}.{key}": value for key, value in entry.items()}
            found |= {f"{name}.{index}.{key}": value for index in states for key, value in states[index].items()}
    return {found[name]: name for name in stored if isinstance(found.get(name), Tensor) and found[name].is_meta}
