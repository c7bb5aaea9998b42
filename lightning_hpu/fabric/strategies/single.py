"""One card under Fabric."""

from typing import Any, ClassVar

import torch

from lightning_hpu._core.parallel.single import Single
from lightning_hpu.config import GaudiConfig

from .._lightning import Accelerator, CheckpointIO, Precision, SingleDeviceStrategy
from .card_hooks import CardHooks


class SingleHPUStrategy(CardHooks, SingleDeviceStrategy):
    """One process on one card."""

    strategy_name = "hpu_single"
    variants: ClassVar[dict[str, dict[str, Any]]] = {"single_hpu": {}}  # lightning-habana's name

    def __init__(
        self,
        device: torch.device | str | int = "hpu",
        accelerator: Accelerator | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision: Precision | None = None,
        *,
        gaudi_config: GaudiConfig | str | None = None,
    ) -> None:
        super().__init__(device, accelerator, checkpoint_io, precision, gaudi_config=gaudi_config)
        self.parallelism = Single(self.runtime)

    def use_modules(self, modules: list[int] | None) -> None:
        super().use_modules(modules)
        if modules is not None:  # one card needs no `launch()`, and the first tensor would take any free one
            self.take_card()
