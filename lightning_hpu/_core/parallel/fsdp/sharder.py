"""The options of an FSDP strategy, and how they are applied to a model."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric.utilities.exceptions import MisconfigurationException
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffload, CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, ShardingStrategy
from torchmetrics import Metric

from lightning_hpu._core import torch_internals
from lightning_hpu._core.cards import CARD
from lightning_hpu._core.parallel.fsdp import units
from lightning_hpu._core.parallel.fsdp.units import Policy
from lightning_hpu._core.precision import around_fp8

_SHARDING = ("FULL_SHARD", "SHARD_GRAD_OP", "HYBRID_SHARD")


class Sharder:
    """Takes the arguments of `HPUFSDPStrategy`."""

    def __init__(
        self,
        cpu_offload: bool | CPUOffload | None,
        mixed_precision: Any,
        auto_wrap_policy: Policy | None,
        recompute_policy: Policy | type[nn.Module] | None,
        sharding_strategy: str | ShardingStrategy,
        state_dict_type: str,
    ) -> None:
        if mixed_precision is not None:
            raise MisconfigurationException('`mixed_precision` is not offered. Pass `precision="bf16-mixed"` instead.')
        self.sharding = getattr(sharding_strategy, "name", sharding_strategy)
        if self.sharding not in _SHARDING:
            raise MisconfigurationException(
                f"`sharding_strategy` is one of {_SHARDING}, but got {self.sharding!r}. For no sharding, use"
                ' `strategy="hpu_fast_ddp"`.'
            )
        if state_dict_type not in ("full", "sharded"):
            raise MisconfigurationException(f'`state_dict_type` is "full" or "sharded", but got {state_dict_type!r}.')
        self.offloads = getattr(cpu_offload, "offload_params", cpu_offload)
        self.auto_wrap_policy, self.recompute_policy = auto_wrap_policy, recompute_policy
        self.state_dict_type = state_dict_type
        self.mesh: DeviceMesh | None = None

    def connect(self, nodes: int, cards_per_node: int) -> None:
        """Lay out the ranks as a mesh. The process group must exist."""
        if self.mesh is not None:
            return
        if self.sharding == "HYBRID_SHARD":
            self.mesh = init_device_mesh("hpu", (nodes, cards_per_node), mesh_dim_names=("node", "card"))
        else:
            assert dist.group.WORLD is not None
            self.mesh = DeviceMesh.from_group(dist.group.WORLD, "hpu")

    def shard(self, module: nn.Module, precision: str) -> Any:
        """Return the outermost unit, a `Root`."""
        if precision == "bf16-true":
            module.to(torch.bfloat16)
        if self.recompute_policy is not None:
            for part in units.matching(module, self.recompute_policy):
                torch_internals.recompute_in_backward(part)
        mixed = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32, cast_forward_inputs=False)
        return units.shard(
            module,
            self.auto_wrap_policy,
            mesh=self.mesh,
            reshard_after_forward=self.sharding != "SHARD_GRAD_OP",
            mp_policy=mixed if around_fp8(precision) == "bf16-mixed" else MixedPrecisionPolicy(),
            # In eager mode the bridge refuses `pin_memory()` without a device.
            offload_policy=CPUOffloadPolicy(pin_memory=False) if self.offloads else OffloadPolicy(),
        )


def init_context(empty_init: bool | None) -> AbstractContextManager[Any]:
    """Return a context that builds nothing on the card, which may be too small for the whole model."""
    return torch.device("meta") if empty_init else nullcontext()


def move_metrics(module: nn.Module) -> None:
    """Move the state of metrics to the card. It is neither a parameter nor a buffer, so sharding leaves it behind."""
    for part in module.modules():
        if isinstance(part, Metric):
            part.to(CARD)
