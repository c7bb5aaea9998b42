"""Gradient averaging over flat buffers."""

from lightning_hpu._core.gradients import GradientAverager

__all__ = ["GradientAverager"]
__path__: list[str] = []  # for the former submodules, which `_moved_modules` finds
