"""The callbacks for `lightning.pytorch.Trainer`."""

from lightning_hpu.pytorch.callbacks import GaudiCheck, MemoryMonitor, RecompilationMonitor, ThroughputMeter

__all__ = ["GaudiCheck", "MemoryMonitor", "RecompilationMonitor", "ThroughputMeter"]
