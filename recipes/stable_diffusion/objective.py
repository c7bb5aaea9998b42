"""The training loss, for noise prediction, v-prediction and flow matching alike.

Each mixes latents and noise by two coefficients, and asks the denoiser for another mix of the two. So one table,
with a row per noise level, describes any of them.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..common.errors import RecipeError
from .families import Family, Text
from .numerics import float32
from .sampling import flow_shift


class Objective:
    """A sample's noise and its level come from the sample's seed, so batching and sharing out change no result."""

    def __init__(self, family: Family, snr_gamma: float | None = None) -> None:
        self._family = family
        with float32(torch.device("cpu")):
            self._levels = _flow_levels(family, snr_gamma) if family.is_flow else _diffusion_levels(family, snr_gamma)

    def draw(self, seed: int, shape: Sequence[int]) -> tuple[int, Tensor]:
        """A row of the table, and two noises: one that samples the latents, and one to be removed."""
        generator = torch.Generator().manual_seed(seed)
        if self._family.is_flow:  # logit-normal: the middle of the way is the hardest
            fraction = torch.randn((), generator=generator, dtype=torch.float32).sigmoid()
        else:
            fraction = torch.rand((), generator=generator, dtype=torch.float32)
        level = min(int(fraction * len(self._levels)), len(self._levels) - 1)
        return level, torch.randn(2, *shape, generator=generator, dtype=torch.float32)

    def __call__(self, moments: Tensor, text: Text, framing: Tensor, seeds: Sequence[int]) -> Tensor:
        """One loss per image. `moments` is what `Family.encode_images` returns."""
        family = self._family
        levels, noises = zip(*(self.draw(seed, moments.shape[2:]) for seed in seeds), strict=True)
        timesteps, weight, *coefficients = family.upload(self._levels[list(levels)].T.contiguous())
        jitter, noise = family.upload(torch.stack(noises, dim=1))
        latents_in, noise_in, latents_out, noise_out = (value.view(-1, 1, 1, 1) for value in coefficients)
        with float32(family.device):
            latents = moments[:, 0].float() + moments[:, 1].float() * jitter
            noisy, target = latents_in * latents + noise_in * noise, latents_out * latents + noise_out * noise
        prediction = family.denoise(noisy, timesteps, text, framing)
        with float32(family.device):
            return weight * (prediction - target).square().mean(dim=(1, 2, 3))


def _diffusion_levels(family: Family, snr_gamma: float | None) -> Tensor:
    scheduler = family.pipeline.scheduler
    if not hasattr(scheduler, "betas"):
        raise RecipeError(
            f"The checkpoint's {type(scheduler).__name__} has no table of betas, which training a UNet needs."
            " Choose a checkpoint that has one, as those of SD and SDXL do."
        )
    kind, power = scheduler.config.prediction_type, (1 - scheduler.betas).cumprod(0)
    signal, noise, snr = power.sqrt(), (1 - power).sqrt(), power / (1 - power)
    zero, one = torch.zeros_like(power), torch.ones_like(power)
    capped = snr.clamp(max=snr_gamma or torch.inf)
    if kind == "epsilon":
        target, weight = (zero, one), torch.where(snr > 0, capped / snr, 1)
    elif kind == "v_prediction":
        target, weight = (-noise, signal), capped / (snr + 1)
    else:
        raise RecipeError(f"The checkpoint predicts {kind!r}. Training offers `epsilon` and `v_prediction`.")
    timesteps = torch.arange(len(power), dtype=torch.float32)
    return torch.stack([timesteps, one if snr_gamma is None else weight, signal, noise, *target], dim=1)


def _flow_levels(family: Family, snr_gamma: float | None) -> Tensor:
    if snr_gamma is not None:
        raise RecipeError("`--model.snr_gamma` weights a UNet's loss, and this model learns by flow matching. Drop it.")
    scheduler = family.pipeline.scheduler
    count, shift = scheduler.config.num_train_timesteps, flow_shift(scheduler)
    noise = torch.arange(count, 0, -1) / count
    noise = shift * noise / (1 + (shift - 1) * noise)
    one = torch.ones_like(noise)
    return torch.stack([noise * count, one, 1 - noise, noise, -one, one], dim=1)
