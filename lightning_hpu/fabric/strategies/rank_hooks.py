"""Forwards Fabric's hooks of processes to the core: supervised ranks, HCCL, and exact reductions."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor
from typing_extensions import override

from lightning_hpu._core.distributed import collectives
from lightning_hpu._core.parallel.base import Parallelism

from .._lightning import BackwardSyncControl, DDPStrategy
from .launcher import SpawningLauncher, SupervisingLauncher, choose_launcher, join_process_group


class RankHooks(DDPStrategy):
    """Goes between `CardHooks` and Fabric's strategy in the list of bases."""

    parallelism: Parallelism

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._backward_sync_control = _SyncControl()

    @override
    def _configure_launcher(self) -> None:
        self._launcher = choose_launcher(self, self._start_method, SupervisingLauncher, SpawningLauncher)

    @override
    def _setup_distributed(self) -> None:
        self._set_world_ranks()
        self._process_group_backend = self._process_group_backend or collectives.BACKEND
        join_process_group(self.cluster_environment, self._process_group_backend, self._timeout)
        self.parallelism.connect(self.num_nodes, self.num_processes)

    @override
    def barrier(self, *args: Any, **kwargs: Any) -> None:
        collectives.barrier()

    @override
    def all_reduce(self, tensor: Tensor, group: Any = None, reduce_op: Any = "mean") -> Tensor:
        return collectives.all_reduce(tensor, self.root_device, group, reduce_op)


class _SyncControl(BackwardSyncControl):
    @override
    def no_backward_sync(self, module: Any, enabled: bool) -> AbstractContextManager[Any]:
        return module.no_sync() if enabled else nullcontext()
