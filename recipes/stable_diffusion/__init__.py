"""Text-to-image generation and training, from Stable Diffusion 1.x to 3."""

from .data import StableDiffusionDataModule
from .module import StableDiffusionModule
from .pictures import ImageWriter

__all__ = ["ImageWriter", "StableDiffusionDataModule", "StableDiffusionModule"]
