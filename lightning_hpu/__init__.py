"""Intel Gaudi (HPU) support for PyTorch Lightning. Importing it registers the accelerator and its strategies."""

from typing import Any as _Any

from lightning_hpu import _adapters, emulator, pytorch
from lightning_hpu import fabric as fabric
from lightning_hpu._core import bridge as _bridge
from lightning_hpu._core import default_compile as _default_compile
from lightning_hpu._core import hub_kernels as _hub_kernels
from lightning_hpu._core import kernels as _kernels
from lightning_hpu._core import lazy_modules as _lazy_modules
from lightning_hpu._core.parallel.zero import importing as _deepspeed_import
from lightning_hpu.config import GaudiConfig
from lightning_hpu.pytorch import HPUAccelerator, HPUCheckpointIO, HPUPrecisionPlugin, HPUProfiler
from lightning_hpu.pytorch.strategies import (
    FastDDPStrategy,
    HPUDDPStrategy,
    HPUDeepSpeedStrategy,
    HPUFastDDPStrategy,
    HPUFSDPStrategy,
    HPUModelParallelStrategy,
    SingleHPUStrategy,
)

__version__ = "0.2.0"

__all__ = [
    "FastDDPStrategy",
    "GaudiConfig",
    "HPUAccelerator",
    "HPUCheckpointIO",
    "HPUDDPStrategy",
    "HPUDeepSpeedStrategy",
    "HPUFSDPStrategy",
    "HPUFastDDPStrategy",
    "HPUModelParallelStrategy",
    "HPUPrecisionPlugin",
    "HPUProfiler",
    "SingleHPUStrategy",
    "emulate",
]


def emulate(cards: int = 1, card: str | None = None) -> None:
    """Give this process, and those it starts, emulated cards: `"gaudi2"` or `"gaudi3"`. Call it before all else."""
    emulator.emulate(cards, card)


def __getattr__(name: str) -> _Any:
    """The further names that lightning-habana had at its top level."""
    if name == "HPU_AVAILABLE":  # the card is looked for only when this is asked
        return HPUAccelerator.is_available()
    if name in pytorch.__all__:
        return getattr(pytorch, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


_hub_kernels.install()
_bridge.when_loaded(_lazy_modules.install)
_bridge.when_loaded(_kernels.install)
_bridge.when_loaded(_default_compile.install)
_deepspeed_import.contain()
_adapters.register_when_imported()
emulator.emulate_if_asked()
