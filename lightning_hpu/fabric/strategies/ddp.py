from typing_extensions import override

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
