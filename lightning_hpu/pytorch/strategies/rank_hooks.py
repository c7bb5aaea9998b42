"""Forwards the Trainer's hooks of processes to the core: supervised ranks, HCCL, and exact reductions."""

from typing import Any

from torch import Tensor
from typing_extensions import override

from lightning_hpu._core.distributed import collectives
from lightning_hpu._core.parallel.base import Parallelism

from .._lightning import DDPStrategy, choose_launcher, join_process_group, reset_seed
from .launcher import SpawningLauncher, SupervisingLauncher


class RankHooks(DDPStrategy):
    """Starts the ranks and reduces over them, on any device."""

    @override
    def _configure_launcher(self) -> None:
        self._launcher = choose_launcher(self, self._start_method, SupervisingLauncher, SpawningLauncher)

    @override
    def reduce(self, tensor: Tensor, group: Any = None, reduce_op: Any = "mean") -> Tensor:
        return collectives.all_reduce(tensor, self.root_device, group, reduce_op)


class HCCLHooks(RankHooks):
    """Joins the ranks through HCCL. It goes between `CardHooks` and Lightning's strategy in the list of bases."""

    parallelism: Parallelism

    @override
    def setup_distributed(self) -> None:
        reset_seed()
        self.set_world_ranks()
        self._process_group_backend = self._process_group_backend or collectives.BACKEND
        join_process_group(self.cluster_environment, self._process_group_backend, self._timeout)
        self.parallelism.connect(self.num_nodes, self.num_processes)

    @override
    def barrier(self, *args: Any, **kwargs: Any) -> None:
        collectives.barrier()
