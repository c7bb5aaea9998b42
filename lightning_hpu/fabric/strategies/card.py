"""What every strategy that drives a card offers, under Fabric and under the Trainer."""

from abc import ABC
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from lightning_hpu._core import cards, stock_strategies
from lightning_hpu._core.parallel.base import Parallelism
from lightning_hpu._core.runtime import Runtime
from lightning_hpu.config import GaudiConfig

from .._lightning import CheckpointIO
from ..plugins import HPUCheckpointIO


# An object can change only to a class with the same layout in memory, and Lightning's strategies derive from `ABC`.
class OnCard(ABC):
    """Owns the `Runtime`, which has the switches. Each strategy adds its `parallelism`."""

    parallelism: Parallelism
    _checkpoint_io: CheckpointIO | None

    def __init__(self, *args: Any, gaudi_config: GaudiConfig | str | None = None, **kwargs: Any) -> None:
        self.runtime = Runtime(gaudi_config)
        super().__init__(*args, **kwargs)

    @property
    def gaudi_config(self) -> GaudiConfig:
        return self.runtime.config

    @gaudi_config.setter
    def gaudi_config(self, gaudi_config: GaudiConfig | str | None) -> None:
        self.runtime.configure(gaudi_config)

    @property
    def refused_switches(self) -> Mapping[str, str]:
        """The reason for each switch that does not combine with this strategy."""
        return self.parallelism.refused_switches

    @property
    def shards_weights(self) -> bool:
        """Whether calling a module gathers its weights, so that all ranks must make the same calls."""
        return self.parallelism.shards_weights

    @property
    def root_device(self) -> torch.device:
        return cards.with_index(super().root_device)  # type: ignore[misc]

    @property
    def checkpoint_io(self) -> CheckpointIO:
        if self._checkpoint_io is None:
            self._checkpoint_io = HPUCheckpointIO()
        elif getattr(self._checkpoint_io, "checkpoint_io", self) is None:  # such as an empty `AsyncCheckpointIO`
            self._checkpoint_io.checkpoint_io = HPUCheckpointIO()  # type: ignore[attr-defined]
        return self._checkpoint_io

    @checkpoint_io.setter
    def checkpoint_io(self, io: CheckpointIO) -> None:
        self._checkpoint_io = io

    def check_switches(self) -> None:
        stock_strategies.require_unchanged(self)
        self.parallelism.check_switches()

    def use_modules(self, modules: list[int] | None) -> None:
        """Take cards by these module ids, or any if there are none."""
        self.runtime.modules = modules

    def take_card(self) -> None:
        self.check_switches()  # again: they may have changed since the strategy was chosen
        self.runtime.take_card(getattr(self, "local_rank", 0), getattr(self, "num_processes", 1))

    def announce(self, precision: str, *, can_gain: bool = True) -> None:
        """Log what the run uses, and if it `can_gain` from the switches, what to pass for more speed."""
        name = getattr(self, "strategy_name", type(self).__name__)
        self.runtime.announce(name, getattr(self, "world_size", 1), precision, can_gain=can_gain)

    def speed_up(self, module: nn.Module) -> None:
        """Graph or compile, as the switches say, a module that the model calls but does not contain.

        One step of a decoding loop is such a module. This lasts until the strategy is torn down.
        """
        self.runtime.speed_up(module)

    def convert_layers(self, module: nn.Module) -> None:
        """Apply FP8 and fused RMSNorm, if they are on, to a model that was built after the run had started."""
        self.runtime.convert_layers(module)
