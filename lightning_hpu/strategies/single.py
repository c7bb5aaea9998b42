import torch
from lightning.fabric.utilities.types import _DEVICE
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.plugins import CheckpointIO, Precision
from lightning.pytorch.strategies import SingleDeviceStrategy

from lightning_hpu.accelerator import CARD
from lightning_hpu.config import GaudiConfig
from lightning_hpu.strategies.base import HPUStrategy


class SingleHPUStrategy(HPUStrategy, SingleDeviceStrategy):
    """One process on one card."""

    strategy_name = "hpu_single"

    def __init__(
        self,
        device: _DEVICE = "hpu",
        accelerator: Accelerator | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision_plugin: Precision | None = None,
        *,
        gaudi_config: GaudiConfig | str | None = None,
    ) -> None:
        device = CARD if torch.device(device) == torch.device("hpu") else device
        super().__init__(device, accelerator, checkpoint_io, precision_plugin, gaudi_config=gaudi_config)
