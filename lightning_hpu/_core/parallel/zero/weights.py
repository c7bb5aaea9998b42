"""Writes and reads DeepSpeed's folders. Weights are read without an engine, so at any stage and on any number of cards.

DeepSpeed's entry `module` is Lightning's `state_dict`, with the edits of `on_save_checkpoint`. An empty tensor there
stands for a weight of stage 3, which lies in the ranks' partitions.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric.utilities.exceptions import MisconfigurationException
from torch import Tensor

from lightning_hpu._core import checkpoints
from lightning_hpu._core.archives import Archive
from lightning_hpu._core.parallel import shards
from lightning_hpu._core.parallel.zero import _internals, pickles
from lightning_hpu._core.parallel.zero.config import stage_of
from lightning_hpu._core.patching import replaced
from lightning_hpu._core.torch_internals import tree_leaves

TAG = "checkpoint"  # the subfolder, as Lightning names it
MARKER = "zero_to_fp32.py"


def with_partitioned(weights: Mapping[str, Any], module: torch.nn.Module) -> dict[str, Any]:
    """Return a state dict in which the empty tensors of stage 3 are the parameters, which can be gathered."""
    own = module.state_dict(keep_vars=True)
    found = {name: own[name] for name, value in weights.items() if _is_empty(value) and name in own}
    return {**weights, **found}


def write(engine: Any, checkpoint: dict[str, Any], folder: Path, *, exclude_frozen: bool) -> None:
    """Write a Lightning checkpoint and the engine's state in DeepSpeed's layout."""
    parameters = dict(engine.module.named_parameters(remove_duplicate=False))
    # The engine knows the parameters by identity, and in lazy mode each move has replaced them.
    engine.param_names.update({p: name for name, p in engine.module.named_parameters()})
    frozen = {name for name, parameter in parameters.items() if not parameter.requires_grad}
    weights = {k: v for k, v in checkpoint["state_dict"].items() if not (exclude_frozen and k in frozen)}
    omits_frozen = not frozen <= set(weights)  # DeepSpeed stores all of them or none
    by_deepspeed = _internals.stepped_names(engine)
    if engine.zero_optimization_partition_gradients() and not omits_frozen:
        by_deepspeed |= frozen
    stored = {id(parameters[name]) for name in by_deepspeed}
    for name, value in weights.items():  # any other weight of stage 3 is gathered into the first file
        if shards.is_zero_partitioned(value) and id(value) in stored and value is parameters.get(name):
            weights[name] = torch.empty(0)
    state = {key: value for key, value in checkpoint.items() if key not in ("state_dict", "optimizer_states")}
    state["module"] = weights
    for key in [key for key in state if key == "module" or any(map(shards.is_sharded, tree_leaves(state[key])))]:
        gathered = shards.gather_on_rank_zero(state.pop(key))
        if dist.get_rank() == 0:
            state[key] = gathered
    # `zero_to_fp32.py` takes these from `module`, and would leave out the parameters among them.
    others = [name for name in weights if id(parameters.get(name)) not in stored]
    state["buffer_names"] = [name for name in others if isinstance(weights[name], Tensor)]
    with _in_stock_format(engine):
        engine.save_checkpoint(folder, TAG, state, exclude_frozen_parameters=omits_frozen)
    if not engine.zero_optimization() and dist.get_rank() == 0:  # we know our folders by it, and only ZeRO writes it
        (folder / MARKER).write_text('raise SystemExit("Nothing is partitioned here. Use `load_from_checkpoint`.")\n')


def _in_stock_format(engine: Any) -> AbstractContextManager[None]:
    """Have DeepSpeed's default writer save as we do, since in lazy mode `torch.save` is the bridge's."""
    from deepspeed.runtime.checkpoint_engine import TorchCheckpointEngine

    if type(engine.checkpoint_engine) is not TorchCheckpointEngine:
        return nullcontext()
    return replaced(engine.checkpoint_engine, "save", lambda _, state_dict, path: checkpoints.save(state_dict, path))


def resume(engine: Any, folder: Path, *, weights_only: bool | None = None) -> dict[str, Any]:
    """Restore the engine's state, and return the Lightning checkpoint. Its `state_dict` is left for `load`."""
    first = _read_first_file(folder, weights_only)
    was = first["dp_world_size"], _is_of_stage_3(folder)
    if was != (dist.get_world_size(), engine.zero_optimization_partition_weights()):
        raise MisconfigurationException(
            f"{folder} was written by {was[0]} ranks {'at' if was[1] else 'below'} stage 3, and DeepSpeed resumes only"
            " in the same way. To take the weights and the progress from it and restart the optimizer, pass"
            " `load_full_weights=True` to the strategy."
        )
    if engine.load_universal_checkpoint() and weights_only is not False:
        raise MisconfigurationException(
            "DeepSpeed runs the code in the pickles of a universal checkpoint. If you trust it, pass"
            " `weights_only=False`."
        )

    def read_file(_: Any, path: str, map_location: Any = None) -> Any:
        # Copies, since an offloaded optimizer would keep using a mapped file that a later save removes.
        return checkpoints.map_tensors(pickles.load(Path(path), weights_only), Tensor.clone)

    tag = None if engine.load_universal_checkpoint() else TAG  # the file that would name it has no checksum
    with replaced(engine.checkpoint_engine, "load", read_file):
        _, own = engine.load_checkpoint(folder, tag, load_lr_scheduler_states=False, custom_load_fn=lambda **_: None)
    first["state_dict"].update(with_partitioned(first["state_dict"], engine.module))
    return first | own


def read(folder: Path, *, lazily: bool, weights_only: bool | None = None) -> dict[str, Any]:
    """Return the Lightning checkpoint without optimizer state. `lazily`, a weight is joined by its `contiguous()`.

    As for a file, no code in the folder runs unless `weights_only` is False.
    """
    checkpoint = _read_first_file(folder, weights_only)
    if _is_of_stage_3(folder):
        weights, found = checkpoint["state_dict"], _find_parts(folder, checkpoint, weights_only)
        wanted = {name: parts for name, parts in found.items() if _is_empty(weights.get(name))}
        join = cache(_Parts.contiguous)  # tied weights stay one tensor
        weights.update({name: parts if lazily else join(parts) for name, parts in wanted.items()})
    return checkpoint


@dataclass(eq=False)
class _Parts:
    """A weight of stage 3 as it lies in the ranks' files. The last parts may be padded."""

    of_ranks: list[Tensor]
    shape: torch.Size

    def contiguous(self) -> Tensor:
        return torch.cat(self.of_ranks)[: self.shape.numel()].view(self.shape)


def _find_parts(folder: Path, first: dict[str, Any], weights_only: bool | None) -> dict[str, _Parts]:
    ranks, found = range(first["dp_world_size"]), {}
    if frozen := first["frozen_param_shapes"]:
        files = [_read_file_of(rank, "model", folder, weights_only)["frozen_param_fragments"] for rank in ranks]
        found = {name: _Parts([file[name] for file in files], shape) for name, shape in frozen.items()}
    files = [_read_file_of(rank, "optim", folder, weights_only)["optimizer_state_dict"] for rank in ranks]
    for index, shapes in enumerate(first["param_shapes"]):
        sizes = [-(-shape.numel() // len(ranks)) for shape in shapes.values()]
        pieces = zip(*(file["fp32_flat_groups"][index].detach().split(sizes) for file in files), strict=True)
        found |= {name: _Parts(list(parts), shapes[name]) for name, parts in zip(shapes, pieces, strict=True)}
    return found | {name: found[source] for name, source in first["shared_params"].items() if source in found}


def _read_file_of(rank: int, kind: str, folder: Path, weights_only: bool | None) -> dict[str, Any]:
    return pickles.load(_find(folder, f"*zero_pp_rank_{rank}_mp_rank_00_{kind}_states.pt"), weights_only)


def _read_first_file(folder: Path, weights_only: bool | None) -> dict[str, Any]:
    checkpoint = pickles.load(_find(folder, first_file(folder).name), weights_only)
    checkpoint["state_dict"] = checkpoint.pop("module")
    return checkpoint


def first_file(folder: Path) -> Path:
    """Name the file that holds Lightning's entries."""
    return folder / TAG / f"{'zero_pp_rank_0_' * _is_of_stage_3(folder)}mp_rank_00_model_states.pt"


def archives(folder: Path, first: dict[str, Any], *, optimizers: bool) -> list[Archive]:
    """List the files that a folder must have, given the entries of its first. Stage 3 has weights in all of them."""
    is_of_stage_3 = _is_of_stage_3(folder)
    prefix = "bf16_" * any((folder / TAG).glob("bf16_*"))
    names = ["zero_pp_rank_{}_mp_rank_00_model_states.pt"] * is_of_stage_3
    if is_of_stage_3 or (optimizers and (prefix or stage_of(first["ds_config"]))):
        names.append(prefix + "zero_pp_rank_{}_mp_rank_00_optim_states.pt")
    own = [Archive(folder / TAG / name.format(rank), rank) for rank in range(first["dp_world_size"]) for name in names]
    return own if is_of_stage_3 else [Archive(first_file(folder)), *own]


def _find(folder: Path, pattern: str) -> Path:
    for path in (folder / TAG).glob(pattern):
        return path
    raise FileNotFoundError(f"The checkpoint {folder} lacks {TAG}/{pattern}. Copy the files of all ranks into it.")


def _is_of_stage_3(folder: Path) -> bool:
    return any((folder / TAG).glob("zero_*model_states.pt"))


def load(module: torch.nn.Module, weights: Mapping[str, Any], strict: bool) -> None:
    """Load a state dict. A partitioned parameter is gathered, filled and partitioned again, one at a time."""
    shards.accept_whole_weights(module)
    own, ready = module.state_dict(keep_vars=True), dict(weights)
    for name, saved in weights.items():
        if hasattr(saved, "contiguous") and not shards.is_zero_partitioned(own.get(name)):
            ready[name] = saved.contiguous()
    module.load_state_dict(ready, strict=strict)


def _is_empty(value: Any) -> bool:
    return isinstance(value, Tensor) and value.numel() == 0
