"""The loss against the formulas of Diffusers' training scripts, with its schedulers and its `encode_prompt`."""

import pytest
import torch
import torch.nn.functional as F
from diffusers import DDPMScheduler, EDMEulerScheduler, HeunDiscreteScheduler

from lightning_hpu_recipes.common.errors import RecipeError
from lightning_hpu_recipes.stable_diffusion.numerics import keep_timesteps_exact
from lightning_hpu_recipes.stable_diffusion.objective import Objective
from lightning_hpu_recipes.stable_diffusion.pipelines import take_apart
from tests.processes import BARE
from tests.recipes.stable_diffusion.pipelines import SIZE, tiny

CAPTIONS, SEEDS = ["a red cat", "a blue dog", "a dog"], [5, 6, 7]
FRAMING = torch.tensor([[40, 30, 2, 0, SIZE, SIZE]] * 3)


def diffusers_losses(name, pipeline, pixels, levels, jitter, noise, snr_gamma):
    vae = pipeline.vae
    posterior = vae.encode(pixels / 127.5 - 1).latent_dist
    latents = posterior.mean + posterior.std * jitter - (vae.config.shift_factor or 0)
    if name == "sdxl":
        mean, std = (torch.tensor(row).view(4, 1, 1) for row in (vae.config.latents_mean, vae.config.latents_std))
        latents = (latents - mean) / std
    latents, weight = latents * vae.config.scaling_factor, 1

    if name == "sd3":
        tokens, _, pooled, _ = pipeline.encode_prompt(CAPTIONS, None, None)
        timesteps, target = pipeline.scheduler.timesteps[levels], noise - latents
        noisy = pipeline.scheduler.scale_noise(latents, timesteps, noise)
        prediction = pipeline.transformer(noisy, tokens, pooled, timesteps).sample
    else:
        scheduler, added = DDPMScheduler.from_config(pipeline.scheduler.config), None
        if name == "sdxl":
            tokens, _, pooled, _ = pipeline.encode_prompt(CAPTIONS)
            added = {"text_embeds": pooled, "time_ids": FRAMING.float()}
        else:
            tokens, _ = pipeline.encode_prompt(CAPTIONS, "cpu", 1, False)
        target = scheduler.get_velocity(latents, noise, levels) if name == "sd2" else noise
        prediction = pipeline.unet(scheduler.add_noise(latents, noise, levels), levels, tokens, added_cond_kwargs=added)
        prediction = prediction.sample
        if snr_gamma:
            snr = scheduler.alphas_cumprod[levels] / (1 - scheduler.alphas_cumprod[levels])
            weight = snr.clamp(max=snr_gamma) / (snr + (name == "sd2"))
    return weight * F.mse_loss(prediction, target, reduction="none").mean((1, 2, 3))


@pytest.mark.parametrize(
    ("name", "snr_gamma"), [("sd", None), ("sd", 0.05), ("sd2", None), ("sd2", 0.05), ("sdxl", None), ("sd3", None)]
)
def test_the_loss_is_that_of_diffusers(name, snr_gamma):
    family = take_apart(tiny(name))
    objective, pixels = Objective(family, snr_gamma), torch.randint(256, (3, 3, SIZE, SIZE), dtype=torch.uint8)
    levels, noises = zip(*(objective.draw(seed, family.latent_shape(SIZE, SIZE)) for seed in SEEDS), strict=True)
    expected = diffusers_losses(name, tiny(name), pixels, torch.tensor(levels), *torch.stack(noises, 1), snr_gamma)
    losses = objective(family.encode_images(pixels), family.encode_text(CAPTIONS), FRAMING, SEEDS)
    torch.testing.assert_close(losses, expected)


def test_training_takes_the_noise_schedule_that_the_pipeline_draws_with():
    def loss_with(scheduler):
        family.pipeline.scheduler = scheduler
        return Objective(family)(torch.ones(3, 2, 4, 8, 8), family.encode_text(CAPTIONS), FRAMING, SEEDS)

    family, heun = take_apart(tiny("sd")), HeunDiscreteScheduler()  # its default betas are not those of DDPM
    torch.testing.assert_close(loss_with(heun), loss_with(DDPMScheduler(trained_betas=heun.betas.tolist())))
    with pytest.raises(RecipeError, match="EDMEulerScheduler has no table of betas"):
        loss_with(EDMEulerScheduler())


@pytest.mark.parametrize(("name", "share"), [("sd", 0.5), ("sd3", 0.728)])
def test_noise_levels_are_uniform_for_a_unet_and_logit_normal_for_flow_matching(name, share):
    objective = Objective(take_apart(tiny(name)))
    levels = [objective.draw(seed, (1,))[0] for seed in range(2000)]
    assert sum(250 <= level < 750 for level in levels) / 2000 == pytest.approx(share, abs=0.03)


@pytest.mark.hpu(env=BARE)
def test_the_vendors_autocast_leaves_the_timestep_embedding_exact():
    unet, timesteps = tiny("sd").unet, torch.tensor([981.0, 499.0])
    expected = unet.time_proj(timesteps)
    with torch.autocast("hpu", torch.bfloat16):
        assert (unet.time_proj(timesteps.to("hpu")).cpu() - expected).abs().max() > 0.3
        keep_timesteps_exact(unet)
        torch.testing.assert_close(unet.time_proj(timesteps.to("hpu")).cpu(), expected)
