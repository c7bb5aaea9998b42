"""Fabric uses the Trainer's accelerator."""

from ._lightning import HPUAccelerator

__all__ = ["HPUAccelerator"]
