"""The weights in a DeepSpeed checkpoint. They are read without an engine, so for any stage and any number of cards.

DeepSpeed's entry `module` is Lightning's `state_dict`, with the edits of `on_save_checkpoint`. An empty tensor there
stands for a weight of stage 3, which lies in the ranks' partitions.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric.utilities.exceptions import MisconfigurationException
from torch import Tensor

from lightning_hpu._core.parallel import shards
from lightning_hpu._core.torch_internals import tree_leaves

TAG = "checkpoint"  # the subfolder, as Lightning names it
MARKER = "zero_to_fp32.py"


def with_partitioned(weights: Mapping[str, Any], module: torch.nn.Module) -> dict[str, Any]:
    """A state dict in which the empty tensors of stage 3 are the parameters themselves, which can be gathered."""
    own = module.state_dict(keep_vars=True)
    found = {name: own[name] for name, value in weights.items() if _is_empty(value) and name in own}
    return {**weights, **found}


def write(engine: Any, checkpoint: dict[str, Any], folder: Path, *, exclude_frozen: bool) -> None:
    parameters = dict(engine.module.named_parameters(remove_duplicate=False))
    # The engine knows the parameters by identity, and in lazy mode each move has replaced them.
    engine.param_names.update({p: name for name, p in engine.module.named_parameters()})
    frozen = {name for name, parameter in parameters.items() if not parameter.requires_grad}
    weights = {k: v for k, v in checkpoint["state_dict"].items() if not (exclude_frozen and k in frozen)}
    omits_frozen = not frozen <= set(weights)  # DeepSpeed stores all of them or none
    for name, value in weights.items():
        if (
            shards.is_zero_partitioned(value)
            and value is parameters.get(name)
            and not (omits_frozen and name in frozen)
        ):
            weights[name] = torch.empty(0)
    state = {key: value for key, value in checkpoint.items() if key not in ("state_dict", "optimizer_states")}
    state["module"] = weights
    for key in [key for key in state if key == "module" or any(map(shards.is_sharded, tree_leaves(state[key])))]:
        gathered = shards.gather_on_rank_zero(state.pop(key))
        if dist.get_rank() == 0:
            state[key] = gathered
    engine.save_checkpoint(folder, TAG, state, exclude_frozen_parameters=omits_frozen)


def resume(engine: Any, folder: Path) -> dict[str, Any]:
    """Restore the engine's state, and return the Lightning checkpoint. Its `state_dict` is left for `load`."""
    first = _read_first_file(folder)
    was = first["dp_world_size"], any((folder / TAG).glob("zero_*model_states.pt"))
    if was != (dist.get_world_size(), engine.zero_optimization_partition_weights()):
        raise MisconfigurationException(
            f"{folder} was written by {was[0]} ranks {'at' if was[1] else 'below'} stage 3, and DeepSpeed resumes only"
            " in the same way. To take the weights and the progress from it and restart the optimizer, pass"
            " `load_full_weights=True` to the strategy."
        )
    _, own = engine.load_checkpoint(folder, load_lr_scheduler_states=False, custom_load_fn=lambda **_: None)
    first["state_dict"].update(with_partitioned(first["state_dict"], engine.module))
    return first | own


def _read_first_file(folder: Path) -> dict[str, Any]:
    first = min((folder / TAG).glob("*model_states.pt"))
    checkpoint: dict[str, Any] = torch.serialization.load(first, "cpu", weights_only=False, mmap=True)
    checkpoint["state_dict"] = checkpoint.pop("module")
    return checkpoint


def read(folder: Path, *, lazily: bool) -> dict[str, Any]:
    """The Lightning checkpoint without optimizer state. `lazily`, a weight is joined by its `contiguous()`."""
    checkpoint = _read_first_file(folder)
    weights = checkpoint["state_dict"]
    if any((folder / TAG).glob("zero_*model_states.pt")):
        from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

        joined = get_fp32_state_dict_from_zero_checkpoint(str(folder), TAG, lazy_mode=lazily)
        weights.update({name: joined[name] for name in joined if _is_empty(weights.get(name))})
    return checkpoint


def load(module: torch.nn.Module, weights: Mapping[str, Any], strict: bool) -> None:
    """As `load_state_dict`. A partitioned parameter is gathered, filled and partitioned again, one at a time."""
    shards.accept_whole_weights(module)
    own, ready = module.state_dict(keep_vars=True), dict(weights)
    for name, saved in weights.items():
        if hasattr(saved, "contiguous") and not shards.is_zero_partitioned(own.get(name)):
            ready[name] = saved.contiguous()
    module.load_state_dict(ready, strict=strict)


def _is_empty(value: Any) -> bool:
    return isinstance(value, Tensor) and value.numel() == 0
