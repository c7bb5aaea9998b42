"""Named functions over DeepSpeed's private state. Each name is read so that a rename raises."""

import sys
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch.distributed as dist
from torch import Size, Tensor
from torch._weights_only_unpickler import Unpickler

WeightsOnlyUnpickler = Unpickler

_ON_EACH_PARAMETER = (
    *("_hp_mapping", "_dp_group"),
    *("get_full_hp_param", "get_full_hp_grad", "set_full_hp_param", "set_full_hp_grad"),
)
_ON_SOME_PARAMETERS = ("_index_in_param_group", "_zero_optimizer", "load_hp_checkpoint_state")


def is_held_gathered(parameter: Tensor) -> bool:
    """Tell whether the code runs within a `GatheredParameters` of this parameter."""
    if "deepspeed" not in sys.modules:
        return False
    from deepspeed.runtime.zero.partition_parameters import DS_Z3_GATHERED_PARAM_CONTEXT_DEPTH_ATTR

    return hasattr(parameter, DS_Z3_GATHERED_PARAM_CONTEXT_DEPTH_ATTR)


def whole_shape(parameter: Any) -> Size:
    """Return the shape of a parameter, also while stage 3 keeps it empty."""
    return Size(parameter.ds_shape if hasattr(parameter, "ds_id") else parameter.shape)


@dataclass
class Partition:
    """What this rank steps of some parameters."""

    master: Tensor  # the optimizer's weights: flat under ZeRO, and a float32 copy unless they are the model's own
    weights: Tensor  # the model's own values of that range
    parameters: list[Any]  # all of the group, also those that lie wholly on other ranks
    starts: list[int | None]  # where each begins in `master`, if it has a part there


def partitions(engine: Any) -> list[Partition]:
    """List this rank's partitions, for each of the optimizers that DeepSpeed wraps around the user's."""
    from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
    from deepspeed.runtime.fp16.fused_optimizer import FP16_Optimizer
    from deepspeed.runtime.fp16.unfused_optimizer import FP16_UnfusedOptimizer
    from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3

    optimizer = engine.optimizer
    if optimizer is engine.basic_optimizer:  # float32 without ZeRO
        return [Partition(p, p, [p], [0]) for group in optimizer.param_groups for p in group["params"]]
    if isinstance(optimizer, FP16_UnfusedOptimizer):  # 16 bits without ZeRO
        pairs = zip(optimizer.fp32_groups, optimizer.fp16_groups, strict=True)
        return [Partition(master, p, [p], [0]) for pair in pairs for master, p in zip(*pair, strict=True)]
    if isinstance(optimizer, FP16_Optimizer):  # the same with DeepSpeed's own Adam
        masters, weights, groups = optimizer.fp32_groups_flat, optimizer.fp16_groups_flat, optimizer.fp16_groups
        starts = [_starts([p.numel() for p in group]) for group in groups]
    elif isinstance(optimizer, DeepSpeedZeroOptimizer_Stage3):
        masters, weights = optimizer.fp32_partitioned_groups_flat, optimizer.fp16_partitioned_groups_flat
        groups = optimizer.fp16_groups
        starts = [_starts([p.partition_numel() for p in group]) for group in groups]
    else:
        if isinstance(optimizer, BF16_Optimizer):  # stage 1 with float32 gradients
            masters, of_ranks = optimizer.fp32_groups_flat_partition, optimizer.bf16_partitioned_groups
            groups = optimizer.bf16_groups
        else:  # stages 1 and 2
            masters, of_ranks = optimizer.single_partition_of_fp32_groups, optimizer.parallel_partitioned_bit16_groups
            groups = optimizer.bit16_groups
        ranks = map(dist.get_rank, optimizer.real_dp_process_group)
        weights = [parts[rank] for parts, rank in zip(of_ranks, ranks, strict=True)]
        starts = [[p._hp_mapping and p._hp_mapping.get_hp_fragment_address().start for p in group] for group in groups]
    return [Partition(*fields) for fields in zip(masters, weights, groups, starts, strict=True)]


def stepped_parameters(engine: Any) -> list[Any]:
    """List the model's parameters that the optimizer steps."""
    return [parameter for partition in partitions(engine) for parameter in partition.parameters]


def stepped_names(engine: Any) -> set[str]:
    """Name the parameters whose float32 weights ZeRO saves with its optimizer."""
    groups = engine._get_zero_param_shapes() if engine.zero_optimization() else []
    return {name for shapes in groups for name in shapes}


def _starts(sizes: list[int]) -> list[int | None]:
    return [0, *accumulate(sizes[:-1])]


def inner_optimizers(engine: Any) -> list[Any]:
    """List the PyTorch optimizers that step the partitions. A partial offload has a second one on the card."""
    optimizer = engine.optimizer
    if optimizer is engine.basic_optimizer:
        return [optimizer]
    is_split = engine.zero_optimization_stage() == 3 and optimizer.offload_optimizer and optimizer.partial_offload != 1
    return [optimizer.optimizer, optimizer.backup_optimizer] if is_split else [optimizer.optimizer]


def without_copy_back(options: dict[str, Any]) -> tuple[dict[str, Any], bool]:
    """Take out the argument with which stage 3 has `DeepSpeedCPUAdam` upload a whole partition as it steps."""
    return {name: value for name, value in options.items() if name != "bf16_copy"}, "bf16_copy" in options


def set_max_norm(engine: Any, max_norm: float) -> None:
    """Have the optimizer that DeepSpeed wraps around the user's clip its next steps, or not if `max_norm` is 0."""
    if engine.optimizer.clip_grad != max_norm:
        engine.optimizer.clip_grad = max_norm


def offer_gradient(engine: Any, parameter: Tensor, gradient: Tensor) -> None:
    """Give stage 1 a gradient to average that the backward pass did not make."""
    from deepspeed.runtime.bf16_optimizer import BF16_Optimizer

    if not isinstance(engine.optimizer, BF16_Optimizer):  # which averages whole buffers
        parameter.grad = gradient
        if engine.optimizer.use_grad_accum_attribute:
            engine.optimizer._fill_param_grad_accum_attribute(parameter)


def loss_scale(engine: Any) -> float:
    return float(engine._get_optimizer_loss_scale() or 1) if engine.fp16_enabled() else 1.0


def forget_engine(parameter: Tensor) -> None:
    """Remove the process group that stages 1 and 2 leave on a parameter, so that it can be copied and pickled."""
    for name in _ON_EACH_PARAMETER:
        delattr(parameter, name)
    for name in _ON_SOME_PARAMETERS:
        vars(parameter).pop(name, None)


def classes_in_checkpoints() -> list[Any]:
    """List the plain records that DeepSpeed pickles beside the optimizer's state."""
    from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler, LossScaler
    from deepspeed.runtime.zero.config import ZeroStageEnum
    from deepspeed.utils.tensor_fragment import fragment_address

    return [DynamicLossScaler, LossScaler, ZeroStageEnum, fragment_address]


def is_called_by_user() -> bool:
    """Tell whether the running torch function was called by code that does not know how ZeRO lays tensors out."""
    frame: Any = sys._getframe(1)
    while frame.f_code.co_name != "__torch_function__":
        frame = frame.f_back
    while frame := frame.f_back:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in ("torch", "habana_frameworks", "copy") and frame.f_code.co_name != "__torch_function__":
            return package not in ("deepspeed", "lightning_hpu")
    return False
