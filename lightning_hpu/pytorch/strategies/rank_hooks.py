"""Forwards the hooks of processes to the core: supervised ranks, HCCL, and exact reductions."""

from typing import Any

import torch.distributed as dist
from torch import Tensor
from typing_extensions import override

from lightning_hpu._core.distributed import collectives

from .. import _internals
from .._lightning import DDPStrategy, MisconfigurationException, reset_seed
from .launcher import SupervisingLauncher, join_process_group


class RankHooks(DDPStrategy):
    """It goes between `CardHooks` and Lightning's strategy in the list of bases."""

    @override
    def _configure_launcher(self) -> None:
        self._launcher = SupervisingLauncher.for_strategy(self, self._start_method)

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

    @override
    def on_validation_start(self) -> None:
        if not getattr(self, "shards_weights", False):
            return
        assert self.lightning_module is not None
        counts: list[Any] = [None] * self.world_size
        dist.all_gather_object(counts, _internals.batches_per_loader(self.lightning_module.trainer))
        if any(count != counts[0] for count in counts):
            raise MisconfigurationException(
                f"The ranks have {counts} batches, but with sharded weights each step needs all of them, and one would"
                " wait forever. Give the loader a `DistributedSampler`, which pads, or pad the data."
            )

    on_test_start = on_predict_start = on_validation_start
