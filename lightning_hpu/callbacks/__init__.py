"""Measurements that make the host wait only at logging steps, and a check of the first steps."""

from lightning_hpu.callbacks.check import GaudiCheck
from lightning_hpu.callbacks.memory import MemoryMonitor
from lightning_hpu.callbacks.recompilation import RecompilationMonitor
from lightning_hpu.callbacks.throughput import ThroughputMeter

__all__ = ["GaudiCheck", "MemoryMonitor", "RecompilationMonitor", "ThroughputMeter"]
