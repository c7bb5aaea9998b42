"""T5 fine-tuning for summarisation."""

from .data import T5DataModule
from .module import T5Module

__all__ = ["T5DataModule", "T5Module"]
