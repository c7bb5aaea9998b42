"""Keeps in float32 what 16 bits would spoil. The vendor's autocast policy rounds every multiplication."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from diffusers.models.embeddings import Timesteps
from torch import Tensor, nn


@contextmanager
def float32(device: torch.device) -> Iterator[None]:
    """Suspend the Trainer's precision: its autocast, or its default type."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        torch.set_default_dtype(default)


class ExactTimesteps(Timesteps):
    """The sinusoids of a timestep. Their phases reach 1000, where bfloat16 is off by up to two radians."""

    def forward(self, timesteps: Tensor) -> Tensor:
        with torch.autocast(timesteps.device.type, enabled=False):
            return super().forward(timesteps)


def keep_timesteps_exact(denoiser: nn.Module) -> None:
    """Change this instance alone. The layers have no weights, so what is saved stays the same."""
    for name, layer in list(denoiser.named_modules()):
        if type(layer) is Timesteps:
            exact = ExactTimesteps(layer.num_channels, layer.flip_sin_to_cos, layer.downscale_freq_shift, layer.scale)
            denoiser.set_submodule(name, exact.train(layer.training))
