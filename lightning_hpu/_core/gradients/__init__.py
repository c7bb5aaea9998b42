"""Gradient averaging over flat buffers. It knows no device and no Trainer."""

from lightning_hpu._core.gradients.averager import GradientAverager

__all__ = ["GradientAverager"]
