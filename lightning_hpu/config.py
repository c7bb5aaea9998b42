"""The switches of a strategy."""

from lightning_hpu._core.config import GaudiConfig

__all__ = ["GaudiConfig"]

GaudiConfig.__module__ = __name__  # pickles and configs store this path
