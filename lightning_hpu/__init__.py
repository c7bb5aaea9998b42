"""Intel Gaudi (HPU) support for PyTorch Lightning. Importing it registers the accelerator and its strategies."""

from typing import Any as _Any

from lightning_hpu import bridge as _bridge
from lightning_hpu import emulator as _emulator
from lightning_hpu import pytorch as _lightning_habana
from lightning_hpu import registration as _registration
from lightning_hpu.accelerator import HPUAccelerator
from lightning_hpu.checkpoint import HPUCheckpointIO
from lightning_hpu.config import GaudiConfig
from lightning_hpu.precision import HPUPrecisionPlugin
from lightning_hpu.profiler import HPUProfiler
from lightning_hpu.strategies import (
    FastDDPStrategy,
    HPUDDPStrategy,
    HPUDeepSpeedStrategy,
    HPUFastDDPStrategy,
    HPUFSDPStrategy,
    SingleHPUStrategy,
)

__version__ = "0.1.0"

__all__ = [
    "FastDDPStrategy",
    "GaudiConfig",
    "HPUAccelerator",
    "HPUCheckpointIO",
    "HPUDDPStrategy",
    "HPUDeepSpeedStrategy",
    "HPUFSDPStrategy",
    "HPUFastDDPStrategy",
    "HPUPrecisionPlugin",
    "HPUProfiler",
    "SingleHPUStrategy",
    "emulate",
]


def emulate(cards: int = 1) -> None:
    """Give this process, and those it starts, `cards` emulated Gaudi cards. Call it at the top of the script."""
    _emulator.emulate(cards)


def __getattr__(name: str) -> _Any:
    """The further names that lightning-habana had at its top level."""
    if name == "HPU_AVAILABLE":  # the card is looked for only when this is asked
        return HPUAccelerator.is_available()
    if name in _lightning_habana.__all__:
        return getattr(_lightning_habana, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


_registration.register()
_bridge.when_loaded(_registration.adapt_to_bridge)
_emulator.emulate_if_asked()
