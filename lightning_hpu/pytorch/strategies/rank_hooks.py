"""Forwards the hooks of processes to the core: supervised ranks, HCCL, and exact reductions."""

from typing import Any

from torch import Tensor
from typing_extensions import override

from lightning_hpu._core.distributed import collectives, replicas

from .._lightning import DDPStrategy, reset_seed
from .launcher import SpawningLauncher, SupervisingLauncher, choose_launcher, join_process_group


class RankHooks(DDPStrategy):
    """It goes between `CardHooks` and Lightning's strategy in the list of bases."""

    @override
    def _configure_launcher(self) -> None:
        self._launcher = choose_launcher(self, self._start_method, SupervisingLauncher, SpawningLauncher)

    @override
    def setup_distributed(self) -> None:
        reset_seed()
        self.set_world_ranks()
        self._process_group_backend = self._process_group_backend or collectives.BACKEND
        join_process_group(self.cluster_environment, self._process_group_backend, self._timeout)

    @override
    def barrier(self, *args: Any, **kwargs: Any) -> None:
        collectives.barrier()

    @override
    def reduce(self, tensor: Tensor, group: Any = None, reduce_op: Any = "mean") -> Tensor:
        return collectives.all_reduce(tensor, self.root_device, group, reduce_op)

    def share_buffers(self) -> None:
        """Give every rank the buffers of rank 0, before validation and after training."""
        assert self.lightning_module is not None
        replicas.broadcast(self.lightning_module)

    @override
    def on_train_end(self) -> None:
        self.share_buffers()

    def explain(self, error: Exception) -> str | None:
        """The cause and the remedy, if this is a library's error that follows from the choice of strategy."""
        return None
