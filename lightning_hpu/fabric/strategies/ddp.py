from typing import Any

from torch import nn
from typing_extensions import override

from lightning_hpu._core.distributed import ddp_guard

from .._lightning import DDPStrategy, TrainerDDPStrategy
from .card_hooks import CardHooks
from .rank_hooks import RankHooks


class HPUDDPStrategy(CardHooks, RankHooks, DDPStrategy):
    """PyTorch's DistributedDataParallel on Gaudi. It takes `gaudi_config` and the arguments of `DDPStrategy`."""

    strategy_name = "hpu_ddp"
    variants = TrainerDDPStrategy.variants

    @override
    def _determine_ddp_device_ids(self) -> None:
        """Given ids, Fabric opens a CUDA stream."""

    @override
    def wrap(self, module: nn.Module) -> nn.Module:
        wrapper = super().wrap(module)
        ddp_guard.watch(wrapper)
        return wrapper

    @override
    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        ddp_guard.check([optimizer], averages_unfrozen=False)
        return super().optimizer_step(optimizer, **kwargs)
