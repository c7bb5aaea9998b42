"""The Trainer uses Fabric's checkpoint plugin."""

from .._lightning import HPUCheckpointIO

__all__ = ["HPUCheckpointIO"]
