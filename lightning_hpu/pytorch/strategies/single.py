"""One card under the Trainer."""

import torch

from lightning_hpu._core.parallel.single import Single
from lightning_hpu.config import GaudiConfig

from .._lightning import Accelerator, CheckpointIO, Precision, SingleDeviceStrategy
from .card_hooks import CardHooks


class SingleHPUStrategy(CardHooks, SingleDeviceStrategy):
    """One process on one card."""

    strategy_name = "hpu_single"

    def __init__(
        self,
        device: torch.device | str | int = "hpu",
        accelerator: Accelerator | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision_plugin: Precision | None = None,
        *,
        gaudi_config: GaudiConfig | str | None = None,
    ) -> None:
        super().__init__(device, accelerator, checkpoint_io, precision_plugin, gaudi_config=gaudi_config)
        self.parallelism = Single(self.runtime)
