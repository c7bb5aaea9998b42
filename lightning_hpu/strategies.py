"""The strategies for `lightning.pytorch.Trainer`."""

from lightning_hpu.pytorch.strategies import (
    FastDDPStrategy,
    HPUDDPStrategy,
    HPUDeepSpeedStrategy,
    HPUFastDDPStrategy,
    HPUFSDPStrategy,
    SingleHPUStrategy,
)

__all__ = [
    "FastDDPStrategy",
    "HPUDDPStrategy",
    "HPUDeepSpeedStrategy",
    "HPUFSDPStrategy",
    "HPUFastDDPStrategy",
    "SingleHPUStrategy",
]
__path__: list[str] = []  # for the former submodules, which `_moved_modules` finds
