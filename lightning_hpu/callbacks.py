"""The callbacks for `lightning.pytorch.Trainer`."""

from lightning_hpu.pytorch.callbacks import GaudiCheck, MemoryMonitor, RecompilationMonitor, ThroughputMeter

__all__ = ["GaudiCheck", "MemoryMonitor", "RecompilationMonitor", "ThroughputMeter"]
__path__: list[str] = []  # for the former submodules, which `_moved_modules` finds
