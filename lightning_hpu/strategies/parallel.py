"""What our strategies of several processes share: supervised ranks, and reductions that are exact on any backend."""

from typing import Any

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.fabric.utilities.distributed import _init_dist_connection
from lightning.fabric.utilities.seed import reset_seed
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor
from typing_extensions import override

from lightning_hpu.accelerator import CARD
from lightning_hpu.strategies import cluster, loops
from lightning_hpu.strategies.base import HPUStrategy
from lightning_hpu.strategies.launcher import SupervisingLauncher

_LOCALLY = {"SUM": torch.sum, "MAX": torch.amax, "MIN": torch.amin, "PRODUCT": torch.prod}


class SupervisedStrategy(DDPStrategy):
    """Knows no device."""

    @override
    def _configure_launcher(self) -> None:
        assert self.cluster_environment is not None
        self._launcher = SupervisingLauncher(self.cluster_environment, self.num_processes, self.num_nodes)

    @override
    def setup(self, trainer: pl.Trainer) -> None:
        super().setup(trainer)
        loops.agree_on_sigterm_at_logging_steps(trainer)

    @override
    def reduce(self, tensor: Tensor, group: Any = None, reduce_op: Any = "mean") -> Tensor:
        """HCCL has no average and rounds whole numbers above 2**24, so both are worked out here."""
        if not isinstance(tensor, Tensor) or not dist.is_initialized():
            return tensor
        name = _op_name(reduce_op)
        op = "SUM" if name in ("MEAN", "AVG") else name
        value = tensor.to(self.root_device)
        size = dist.get_world_size(group)
        if value.is_floating_point() or op not in _LOCALLY:
            dist.all_reduce(value, getattr(dist.ReduceOp, op), group)
        else:
            gathered = [torch.empty_like(value) for _ in range(size)]
            dist.all_gather(gathered, value.contiguous(), group)
            value = _LOCALLY[op](torch.stack(gathered), 0).to(value.dtype)  # type: ignore[operator]
        if op != name:
            value = value.div_(size) if value.is_floating_point() else value / size
        return tensor.copy_(value) if value.dtype == tensor.dtype else value.to(tensor.device)


def _op_name(op: Any) -> str:
    if op is None:
        return "SUM"
    return op.upper() if isinstance(op, str) else str(getattr(op, "op", op).name)


class HPUParallelBase(HPUStrategy, SupervisedStrategy):
    """One process per card, over HCCL."""

    @property
    @override
    def root_device(self) -> torch.device:
        device = super().root_device
        return CARD if device == torch.device("hpu") else device

    @override
    def _configure_launcher(self) -> None:
        if self._start_method != "popen":
            raise ValueError(f"HPU ranks are started as scripts, so `start_method={self._start_method!r}` cannot be.")
        assert self.cluster_environment is not None
        cluster.undo_bridge_defaults(self.cluster_environment, self.num_nodes)
        super()._configure_launcher()

    @override
    def setup_distributed(self) -> None:
        # As Lightning's, without `device_id`, which older bridges refuse.
        reset_seed()
        self.set_world_ranks()
        self._process_group_backend = self._get_process_group_backend()
        assert self.cluster_environment is not None
        _init_dist_connection(self.cluster_environment, self._process_group_backend, timeout=self._timeout)

    @override
    def _get_process_group_backend(self) -> str:
        return self._process_group_backend or "hccl"

    @override
    def determine_ddp_device_ids(self) -> None:
        """Given ids, Lightning opens a CUDA stream."""

    @override
    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if dist.is_initialized():
            dist.barrier(device_ids=[0])
