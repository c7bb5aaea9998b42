"""The adapter for Lightning Fabric. Its modules have lightning-habana's paths."""

from lightning_hpu.config import GaudiConfig

from . import _registration
from .accelerator import HPUAccelerator
from .plugins import HPUCheckpointIO, HPUFSDPPrecision, HPUPrecision
from .strategies import (
    HPUDDPStrategy,
    HPUFastDDPStrategy,
    HPUFSDPStrategy,
    HPUModelParallelStrategy,
    HPUParallelStrategy,
    SingleHPUStrategy,
)

__all__ = [
    "GaudiConfig",
    "HPUAccelerator",
    "HPUCheckpointIO",
    "HPUDDPStrategy",
    "HPUFSDPPrecision",
    "HPUFSDPStrategy",
    "HPUFastDDPStrategy",
    "HPUModelParallelStrategy",
    "HPUParallelStrategy",
    "HPUPrecision",
    "SingleHPUStrategy",
]

_registration.register()
