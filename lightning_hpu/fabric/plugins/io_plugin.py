"""Fabric uses the Trainer's checkpoint plugin."""

from .._lightning import HPUCheckpointIO

__all__ = ["HPUCheckpointIO"]
