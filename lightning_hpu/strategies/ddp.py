"""Data parallelism over several cards."""

from typing import Any

from lightning.pytorch.overrides.distributed import _register_ddp_comm_hook
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from typing_extensions import override

from lightning_hpu import bridge
from lightning_hpu.gradients import GradientAverager
from lightning_hpu.strategies.fast_ddp import FastDDPStrategy
from lightning_hpu.strategies.parallel import HPUParallelBase


class HPUFastDDPStrategy(HPUParallelBase, FastDDPStrategy):
    """Fast DDP on Gaudi. It takes `gaudi_config` and the arguments of `FastDDPStrategy`."""

    strategy_name = "hpu_fast_ddp"

    @override
    def _averager(self, model: nn.Module) -> GradientAverager:
        if not bridge.is_lazy():
            return super()._averager(model)
        # Each collective would cut the backward graph, and the bridge has a shortcut for a buffer without gaps.
        return GradientAverager(self._wire_dtype, whole=True, forward_order=model.parameters(), gapless=True)

    @override
    def teardown(self) -> None:
        self._gradients.release()  # while the parameters are those on the card
        super().teardown()


class HPUDDPStrategy(HPUParallelBase):
    """PyTorch's DistributedDataParallel on Gaudi. It takes `gaudi_config` and the arguments of `DDPStrategy`."""

    strategy_name = "hpu_ddp"

    @override
    def _register_ddp_hooks(self) -> None:
        """Lightning registers them on CUDA only."""
        assert isinstance(self.model, DistributedDataParallel)
        _register_ddp_comm_hook(self.model, self._ddp_comm_state, self._ddp_comm_hook, self._ddp_comm_wrapper)

    @classmethod
    @override
    def register_strategies(cls, strategy_registry: Any) -> None:
        super().register_strategies(strategy_registry)
        for find in (True, False):
            name = f"hpu_ddp_find_unused_parameters_{str(find).lower()}"
            strategy_registry.register(name, cls, description=cls.__doc__, override=True, find_unused_parameters=find)
