"""Reads the weights of a DeepSpeed checkpoint without an engine, so for any stage and any number of cards."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from lightning_hpu._core.sharding.shards import is_zero_partitioned

TAG = "checkpoint"  # the subfolder, as Lightning names it


def read(folder: Path) -> dict[str, Any]:
    """The Lightning checkpoint without optimizer state. ZeRO-3's weights are joined only when `load` asks."""
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    first = min((folder / TAG).glob("*model_states.pt"))
    checkpoint: dict[str, Any] = torch.serialization.load(first, "cpu", weights_only=False, mmap=True)
    weights = checkpoint["state_dict"] = checkpoint.pop("module")
    if first.name.startswith("zero_"):
        weights.update(get_fp32_state_dict_from_zero_checkpoint(str(folder), TAG, lazy_mode=True))
    return checkpoint


def load(module: nn.Module, weights: Mapping[str, Any], strict: bool) -> None:
    """As `load_state_dict`, but a partitioned parameter is gathered, filled and partitioned again, one at a time."""
    import deepspeed

    own: Any = module.state_dict(keep_vars=True)
    rest = {}
    for name, saved in weights.items():
        if not is_zero_partitioned(parameter := own.get(name)):
            rest[name] = saved.contiguous() if hasattr(saved, "contiguous") else saved
            continue
        if saved.shape != parameter.ds_shape:
            raise RuntimeError(f"{name} is {saved.shape} in the checkpoint, but {parameter.ds_shape} in the model.")
        with deepspeed.zero.GatheredParameters(parameter, modifier_rank=0):
            if dist.get_rank() == 0:
                parameter.data.copy_(saved.contiguous())
        rest[name] = parameter.data
    module.load_state_dict(rest, strict=strict)
