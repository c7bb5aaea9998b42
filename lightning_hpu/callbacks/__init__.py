"""Measurements that make the host wait only at logging steps."""

from lightning_hpu.callbacks.memory import MemoryMonitor
from lightning_hpu.callbacks.recompilation import RecompilationMonitor
from lightning_hpu.callbacks.throughput import ThroughputMeter

__all__ = ["MemoryMonitor", "RecompilationMonitor", "ThroughputMeter"]
