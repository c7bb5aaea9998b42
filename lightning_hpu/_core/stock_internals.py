"""Where Lightning's strategies keep each argument of their constructors, and which of them a card cannot honour."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from lightning.fabric.utilities.exceptions import MisconfigurationException
from torch import nn
from torch.distributed.fsdp import BackwardPrefetch

State = Mapping[str, Any]

PARTS = {
    "accelerator": "_accelerator",
    "parallel_devices": "_parallel_devices",
    "cluster_environment": "cluster_environment",
    "checkpoint_io": "_checkpoint_io",
    "precision": "_precision",
    "precision_plugin": "_precision_plugin",
}
"""The arguments that the connector deals with, and their attributes. A conversion leaves them as they are."""


@dataclass(frozen=True)
class Arguments:
    """Describes the constructor of one kind of strategy, under the Trainer and under Fabric.

    Attributes:
        kept: The attribute for each argument that is stored as it was given.
        folded: The arguments that the constructor works into other values.
        holders: The attributes that hold those values, and the `**kwargs`.
        unfold: Takes the object's attributes, and returns the arguments that the holders stand for.
        limited: For each argument that our strategy lacks, the values that it acts on anyway, and the remedy.
    """

    kept: Mapping[str, str]
    folded: tuple[str, ...] = ()
    holders: tuple[str, ...] = ()
    unfold: Callable[[State], dict[str, Any]] = lambda _: {}
    limited: Mapping[str, tuple[tuple[Any, ...], str]] = field(default_factory=dict)


def _private(*names: str) -> dict[str, str]:
    return {name: f"_{name}" for name in names}


def _public(*names: str) -> dict[str, str]:
    return {name: name for name in names}


def _unfold_fsdp(state: State) -> dict[str, Any]:
    arguments = dict(state["kwargs"] if "kwargs" in state else state["_fsdp_kwargs"])
    if recomputed := state["_activation_checkpointing_kwargs"]:
        by_class = partial(_ask, recomputed["check_fn"]) if "check_fn" in recomputed else None
        arguments["activation_checkpointing_policy"] = by_class or recomputed["auto_wrap_policy"]
    for name in ("auto_wrap_policy", "activation_checkpointing_policy"):
        policy = arguments.get(name)
        if not (policy is None or callable(policy) or isinstance(policy, set | list | tuple)):
            raise MisconfigurationException(
                f"A card cannot honour a {type(policy).__name__} as `{name}`. Pass a set of classes, or a function"
                " such as `lambda_auto_wrap_policy`."
            )
    return arguments


def _ask(check: Callable[[nn.Module], bool], module: nn.Module, **_: Any) -> bool:
    return check(module)


def _unfold_deepspeed(state: State) -> dict[str, Any]:
    from deepspeed.utils import logger

    return {"config": state["config"], "logging_level": logger.level}


_GROUP = _private("process_group_backend", "timeout")
_USE_PRECISION = 'Pass `precision="bf16-mixed"` to the Trainer or Fabric instead'
_OWN_SCHEDULE = "Leave it out: FSDP2 decides when it gathers weights, and the results are the same"
_ALL_SHARDED = 'Leave it out to shard the whole model, or use `strategy="hpu_fast_ddp"` to shard nothing'
_OWN_MESH = 'Leave it out. `sharding_strategy="HYBRID_SHARD"` with an `auto_wrap_policy` shards within each node'

SINGLE_DEVICE = Arguments({"device": "_root_device"})

DDP = Arguments(
    _GROUP | _private("start_method", "ddp_comm_state", "ddp_comm_hook", "ddp_comm_wrapper", "model_averaging_period"),
    holders=("_ddp_kwargs",),
    unfold=lambda state: dict(state["_ddp_kwargs"]),
    limited={"mixed_precision": ((None,), _USE_PRECISION)},
)

FSDP = Arguments(
    _GROUP | _private("state_dict_type") | _public("cpu_offload", "mixed_precision", "sharding_strategy"),
    folded=("auto_wrap_policy", "activation_checkpointing", "activation_checkpointing_policy", "device_mesh"),
    holders=("kwargs", "_fsdp_kwargs", "_activation_checkpointing_kwargs"),
    unfold=_unfold_fsdp,
    limited={
        "mixed_precision": ((None,), _USE_PRECISION),
        "device_mesh": ((None,), _OWN_MESH),
        "process_group": ((None,), _OWN_MESH),
        "device_id": ((None,), "Leave it out: each rank uses its own card"),
        "ignored_modules": ((None, [], ()), _ALL_SHARDED),
        "ignored_states": ((None, [], ()), _ALL_SHARDED),
        "param_init_fn": ((None,), "Leave it out, and fill the weights in each module's `reset_parameters`"),
        "use_orig_params": ((True,), "Leave it out: FSDP2 never flattens parameters"),
        "sync_module_states": ((True, False), "Pass True or False"),  # all ranks start from the weights of rank 0
        "backward_prefetch": ((BackwardPrefetch.BACKWARD_PRE,), _OWN_SCHEDULE),
        "forward_prefetch": ((False,), _OWN_SCHEDULE),
        "limit_all_gathers": ((True,), _OWN_SCHEDULE),
    },
)

DEEPSPEED = Arguments(
    _GROUP
    | _public("remote_device", "load_full_weights", "exclude_frozen_parameters")
    | _public("loss_scale", "initial_scale_power", "loss_scale_window", "hysteresis", "min_loss_scale"),
    folded=(
        *("config", "logging_level", "logging_batch_size_per_gpu", "zero_allow_untested_optimizer"),
        *("zero_optimization", "stage", "sub_group_size", "contiguous_gradients", "overlap_comm"),
        *("allgather_partitions", "allgather_bucket_size", "reduce_scatter", "reduce_bucket_size"),
        *("offload_optimizer", "offload_optimizer_device", "optimizer_buffer_count", "pin_memory"),
        *("offload_parameters", "offload_params_device", "params_buffer_count", "params_buffer_size", "max_in_cpu"),
        *("nvme_path", "block_size", "queue_depth", "single_submit", "overlap_events", "thread_count"),
        *("partition_activations", "cpu_checkpointing", "contiguous_memory_optimization"),
        "synchronize_checkpoint_boundary",
    ),
    holders=("config",),
    unfold=_unfold_deepspeed,
)

MODEL_PARALLEL = Arguments(
    _GROUP | _private("parallelize_fn", "data_parallel_size", "tensor_parallel_size", "save_distributed_checkpoint")
)
