"""Measurements that make the host wait only at logging steps, and a check of the first steps."""

from .check import GaudiCheck
from .memory import MemoryMonitor
from .recompilation import RecompilationMonitor
from .throughput import ThroughputMeter

__all__ = ["GaudiCheck", "MemoryMonitor", "RecompilationMonitor", "ThroughputMeter"]
