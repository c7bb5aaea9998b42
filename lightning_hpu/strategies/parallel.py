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

from lightning_hpu._core.distributed.supervision import supervisor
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
        size = dist.get_world_size(group)
        if tensor.is_floating_point() or tensor.is_complex() or op not in _LOCALLY:
            value = tensor.to(self.root_device)
            dist.all_reduce(value, getattr(dist.ReduceOp, op), group)
        else:
            value = _LOCALLY[op](self._gather_on_host(tensor, group), 0).to(tensor.dtype)  # type: ignore[operator]
        if op != name:
            value = value.div_(size) if value.is_floating_point() else value / size
        return tensor.copy_(value) if value.dtype == tensor.dtype else value.to(tensor.device)

    def _gather_on_host(self, numbers: Tensor, group: Any) -> Tensor:
        """A card computes whole numbers in 32 bits, so they travel in halves and are put together on the host."""
        halves = numbers.cpu().long().flatten().contiguous().view(torch.int32).to(self.root_device)
        gathered = [torch.empty_like(halves) for _ in range(dist.get_world_size(group))]
        dist.all_gather(gathered, halves, group)
        return torch.cat(gathered).cpu().view(torch.int64).view(len(gathered), *numbers.shape)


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
        supervisor.start()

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
