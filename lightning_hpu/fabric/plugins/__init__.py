"""Precision plugins and checkpoint files."""

from .fsdp_precision import HPUFSDPPrecision
from .io_plugin import HPUCheckpointIO
from .precision import HPUPrecision

__all__ = ["HPUCheckpointIO", "HPUFSDPPrecision", "HPUPrecision"]
