"""The adapter for Lightning's Trainer. Its modules have lightning-habana's paths."""

from lightning_hpu.config import GaudiConfig

from . import _registration
from .accelerator import HPUAccelerator
from .datamodule import HPUDataModule
from .plugins import HPUCheckpointIO, HPUDeepSpeedPrecisionPlugin, HPUFSDPPrecision, HPUPrecisionPlugin
from .profiler import HPUProfiler
from .strategies import (
    FastDDPStrategy,
    HPUDDPStrategy,
    HPUDeepSpeedStrategy,
    HPUFastDDPStrategy,
    HPUFSDPStrategy,
    HPUModelParallelStrategy,
    HPUParallelStrategy,
    SingleHPUStrategy,
)

__all__ = [
    "FastDDPStrategy",
    "GaudiConfig",
    "HPUAccelerator",
    "HPUCheckpointIO",
    "HPUDDPStrategy",
    "HPUDataModule",
    "HPUDeepSpeedPrecisionPlugin",
    "HPUDeepSpeedStrategy",
    "HPUFSDPPrecision",
    "HPUFSDPStrategy",
    "HPUFastDDPStrategy",
    "HPUModelParallelStrategy",
    "HPUParallelStrategy",
    "HPUPrecisionPlugin",
    "HPUProfiler",
    "SingleHPUStrategy",
]

_registration.register()
