"""PyTorch's DDP under Fabric."""

from typing import Any

from lightning_hpu._core.parallel.ddp import DDP, VARIANTS
from lightning_hpu.config import GaudiConfig

from .._lightning import DDPStrategy
from .card_hooks import CardHooks
from .rank_hooks import RankHooks


class HPUDDPStrategy(CardHooks, RankHooks, DDPStrategy):
    """PyTorch's DistributedDataParallel on Gaudi. It takes `gaudi_config` and the arguments of `DDPStrategy`."""

    strategy_name = "hpu_ddp"
    variants = VARIANTS

    def __init__(self, *args: Any, gaudi_config: GaudiConfig | str | None = None, **kwargs: Any) -> None:
        super().__init__(*args, gaudi_config=gaudi_config, **kwargs)
        self.parallelism = DDP(self.runtime, self._ddp_kwargs)
