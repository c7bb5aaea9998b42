"""Named functions over DeepSpeed's private state."""

import sys
from typing import Any

import torch.distributed as dist
from torch import Tensor

_LEFT_ON_PARAMETERS = (
    *("_hp_mapping", "_dp_group", "_index_in_param_group", "_zero_optimizer", "load_hp_checkpoint_state"),
    *("get_full_hp_param", "get_full_hp_grad", "set_full_hp_param", "set_full_hp_grad"),
)


def is_held_gathered(parameter: Tensor) -> bool:
    """Whether the code runs within a `GatheredParameters` of this parameter."""
    return bool(getattr(parameter, "_ds_z3_gathered_param_context_depth", 0))


def masters_and_weights(optimizer: Any) -> list[tuple[Tensor, Tensor]]:
    """This rank's flat float32 weights, which the optimizer steps, each beside the model's own of that range."""
    if hasattr(optimizer, "fp32_partitioned_groups_flat"):  # stage 3
        masters, weights = optimizer.fp32_partitioned_groups_flat, optimizer.fp16_partitioned_groups_flat
    elif hasattr(optimizer, "single_partition_of_fp32_groups"):  # stages 1 and 2
        masters = optimizer.single_partition_of_fp32_groups
        weights = _own_partitions(optimizer, optimizer.parallel_partitioned_bit16_groups)
    elif hasattr(optimizer, "fp32_groups_flat_partition"):  # stage 1 with float32 gradients
        masters = optimizer.fp32_groups_flat_partition
        weights = _own_partitions(optimizer, optimizer.bf16_partitioned_groups)
    elif hasattr(optimizer, "fp32_groups_flat"):  # 16 bits without ZeRO, fused
        masters, weights = optimizer.fp32_groups_flat, optimizer.fp16_groups_flat
    else:  # without ZeRO; in float32 there are no masters
        masters, weights = (
            [tensor for group in getattr(optimizer, name, ()) for tensor in group]
            for name in ("fp32_groups", "fp16_groups")
        )
    return [(master.data, own.data) for master, own in zip(masters, weights, strict=True)]


def _own_partitions(optimizer: Any, partitions: list[list[Tensor]]) -> list[Tensor]:
    groups = optimizer.real_dp_process_group
    return [of_ranks[dist.get_rank(group)] for of_ranks, group in zip(partitions, groups, strict=True)]


def loss_scale(engine: Any) -> float:
    return float(engine._get_optimizer_loss_scale() or 1) if engine.fp16_enabled() else 1.0


def forget_engine(parameter: Tensor) -> None:
    """Stages 1 and 2 leave their process group on each parameter, which then can be neither copied nor pickled."""
    for name in _LEFT_ON_PARAMETERS:
        vars(parameter).pop(name, None)


def is_called_by_user() -> bool:
    """Whether the running torch function was called by code that does not know how ZeRO lays tensors out."""
    frame: Any = sys._getframe(1)
    while frame.f_code.co_name != "__torch_function__":
        frame = frame.f_back
    while frame := frame.f_back:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in ("torch", "habana_frameworks", "copy") and frame.f_code.co_name != "__torch_function__":
            return package not in ("deepspeed", "lightning_hpu")
    return False
