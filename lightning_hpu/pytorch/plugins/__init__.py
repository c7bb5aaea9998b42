"""Precision plugins and checkpoint files."""

from .deepspeed_precision import HPUDeepSpeedPrecisionPlugin
from .fsdp_precision import HPUFSDPPrecision
from .io_plugin import HPUCheckpointIO
from .precision import HPUPrecisionPlugin

__all__ = ["HPUCheckpointIO", "HPUDeepSpeedPrecisionPlugin", "HPUFSDPPrecision", "HPUPrecisionPlugin"]
