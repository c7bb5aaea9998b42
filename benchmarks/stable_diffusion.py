"""The recipe against Diffusers at the same batch: generation against its pipeline, and training against a plain loop.

On a CPU the model is SD 1.x at a tenth of its width and 128 px. On an accelerator it is whole, at 512 px in bfloat16.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from diffusers import AutoencoderKL, DDIMScheduler, DDPMScheduler, StableDiffusionPipeline, UNet2DConditionModel
from lightning.pytorch import Callback, Trainer, seed_everything
from PIL import Image, ImageOps
from sklearn.datasets import load_sample_images
from torch.utils.data import DataLoader
from transformers import CLIPTextConfig, CLIPTextModel

from benchmarks.harness import Result, Timed, clock, compare
from benchmarks.training import QUIET
from lightning_hpu import GaudiConfig, SingleHPUStrategy
from lightning_hpu._core import bridge
from lightning_hpu_recipes.stable_diffusion import StableDiffusionDataModule, StableDiffusionModule
from lightning_hpu_recipes.stable_diffusion.digits import word_tokenizer

BATCH, IMAGES, EPOCHS, ROUNDS = 4, 8, 5, 9
PROMPTS = [f"a photo of a {thing}" for thing in ("temple", "flower", "lake", "tree", "roof", "leaf", "hill", "wall")]


class Ready(StableDiffusionModule):
    """The recipe on a pipeline that is in memory, as Diffusers' side has it."""

    pipeline: Any

    def load_pipeline(self) -> Any:
        return self.pipeline


def run(device: str) -> Iterator[Result]:
    yield _generation(device)
    with tempfile.TemporaryDirectory() as folder:
        yield _training(device, Path(folder))


def _pipeline(device: str) -> Any:
    """Each part's width is divided by the same number, which keeps their shares of the arithmetic."""
    torch.manual_seed(0)
    shrink, latent_size = (10, 16) if device == "cpu" else (1, 64)
    tokenizer = word_tokenizer(" ".join(PROMPTS).split(), length=77)
    width, groups = 768 // shrink, 4 if device == "cpu" else 32
    text = CLIPTextConfig(hidden_size=width, intermediate_size=4 * width, num_attention_heads=12 // shrink)
    unet = UNet2DConditionModel(
        sample_size=latent_size,
        block_out_channels=[channels // shrink for channels in (320, 640, 1280, 1280)],
        cross_attention_dim=width,
        attention_head_dim=max(1, 8 // shrink),  # despite its name, the number of heads
        norm_num_groups=groups,
    )
    vae = AutoencoderKL(
        block_out_channels=[channels // shrink // groups * groups for channels in (128, 256, 512, 512)],
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        layers_per_block=2,
        norm_num_groups=groups,
    )
    betas = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
    scheduler = DDIMScheduler(**betas, clip_sample=False, steps_offset=1)
    parts = (vae.eval(), CLIPTextModel(text).eval(), tokenizer, unet.eval(), scheduler)
    pipeline = StableDiffusionPipeline(*parts, None, None, requires_safety_checker=False)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def _trainer(device: str, precision: str, **options: Any) -> Trainer:
    if device == "hpu":
        speed_up = {"use_hpu_graphs": True} if bridge.is_lazy() else {"torch_compile": True}
        options["strategy"] = SingleHPUStrategy(gaudi_config=GaudiConfig(use_fused_adam=True, **speed_up))
    return Trainer(accelerator=device, devices=1, precision=32 if device == "cpu" else precision, **QUIET, **options)


class Stopwatch(Callback):
    """From when the model is on the device, as it is for Diffusers, to the end of the work. Caching is within."""

    def __init__(self, device: str) -> None:
        self.device, self.seconds = device, 0.0

    def on_fit_start(self, *_: Any) -> None:
        self.seconds = -clock(self.device)

    def on_train_end(self, *_: Any) -> None:
        self.seconds += clock(self.device)

    on_predict_start, on_predict_end = on_fit_start, on_train_end


def _generation(device: str) -> Result:
    steps, dtype = (5, torch.float32) if device == "cpu" else (50, torch.bfloat16)
    module, pipeline = Ready("random", num_inference_steps=steps), _pipeline(device)
    module.pipeline = _pipeline(device)
    for part in (pipeline.unet, pipeline.vae, pipeline.text_encoder):
        torch.nn.Module.to(part, device, dtype)
    if device == "cuda":  # as the recipe does, and as Diffusers' guide to GPUs advises
        pipeline.unet.to(memory_format=torch.channels_last)

    def ours() -> Timed:
        seed_everything(0, verbose=False)
        watch, data = Stopwatch(device), StableDiffusionDataModule(prompts=PROMPTS, batch_size=BATCH)
        batches: Any = _trainer(device, "bf16-true", callbacks=watch).predict(module, data)
        return Timed([result["image"] for batch in batches for result in batch.values()], watch.seconds)

    def theirs() -> list[Image.Image]:
        images, size = [], pipeline.unet.config.sample_size
        for start in range(0, IMAGES, BATCH):
            # Drawn in float32, as ours is. In 16 bits Diffusers would draw other noise from the same seed.
            generators = [torch.Generator().manual_seed(seed) for seed in range(start, start + BATCH)]
            noise = torch.stack([torch.randn(4, size, size, generator=one) for one in generators]).to(dtype)
            images += pipeline(PROMPTS[start : start + BATCH], num_inference_steps=steps, latents=noise).images
        return images

    def check(mine: Any, other: Any) -> None:
        differences = np.abs(np.array(mine, int) - np.array(other, int))
        between_seeds = np.abs(np.array(other[0], int) - np.array(other[1], int)).mean()
        assert differences.max() <= 1 if device == "cpu" else differences.mean() < between_seeds / 4

    ratios = compare(ours, theirs, check=check, device=device, rounds=ROUNDS)
    return Result(f"Stable Diffusion generation in {steps} steps, against the Diffusers pipeline", ratios, at_least=1)


def _training(device: str, folder: Path) -> Result:
    module, pipeline = Ready("random", sample_prompts=[]), _pipeline(device)
    module.pipeline = _pipeline(device)
    size = module.size[0]
    photos = load_sample_images().images
    for number, prompt in enumerate(PROMPTS):
        Image.fromarray(photos[number % 2][:, 20 * number :]).save(folder / f"{number}.jpg")
        (folder / f"{number}.txt").write_text(prompt)

    def ours() -> Timed:
        caches = {"cache_latents": True, "cache_text": True, "cache_dir": str(folder)}
        data = StableDiffusionDataModule(train_file=str(folder), batch_size=BATCH, hold_out=0, **caches)
        watch, run = Stopwatch(device), {"max_epochs": EPOCHS, "limit_val_batches": 0, "gradient_clip_val": 1.0}
        trainer = _trainer(device, "bf16-mixed", callbacks=watch, log_every_n_steps=IMAGES // BATCH * EPOCHS, **run)
        trainer.fit(module, data)
        return Timed((trainer.global_step, trainer.callback_metrics["train_loss"].item()), watch.seconds)

    def load(numbers: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
        images = [
            ImageOps.fit(Image.open(folder / f"{n}.jpg"), (size, size), Image.Resampling.LANCZOS) for n in numbers
        ]
        tokens = pipeline.tokenizer([PROMPTS[n] for n in numbers], padding="max_length", return_tensors="pt")
        return torch.from_numpy(np.array(images)).permute(0, 3, 1, 2).contiguous() / 127.5 - 1, tokens.input_ids

    def theirs() -> tuple[int, float]:
        loader: Any = DataLoader(range(IMAGES), BATCH, shuffle=True, collate_fn=load)
        return _plain_loop(pipeline, loader, device)

    def check(mine: Any, other: Any) -> None:
        # The two draw different noise, so their losses agree only roughly. The tests compare them exactly.
        np.testing.assert_allclose(mine, other, rtol=0.1)

    ratios = compare(ours, theirs, check=check, device=device, rounds=ROUNDS)
    name = f"Stable Diffusion training with caches, {EPOCHS} epochs with their filling, against a Diffusers loop"
    return Result(name, ratios, at_least=1.2)


def _plain_loop(pipeline: Any, loader: Any, device: str) -> tuple[int, float]:
    unet, vae, encoder = (part.to(device) for part in (pipeline.unet.train(), pipeline.vae, pipeline.text_encoder))
    scheduler = DDPMScheduler.from_config(pipeline.scheduler.config)
    optimizer = torch.optim.AdamW(unet.parameters(), 5e-5, weight_decay=0, fused=device != "hpu")
    losses = []
    for pixels, tokens in (batch for _ in range(EPOCHS) for batch in loader):
        with torch.autocast(device, torch.bfloat16, enabled=device != "cpu"):
            with torch.no_grad():
                latents = vae.encode(pixels.to(device)).latent_dist.sample() * vae.config.scaling_factor
                text = encoder(tokens.to(device))[0]
            noise, timesteps = torch.randn_like(latents), torch.randint(1000, (len(latents),), device=device)
            prediction = unet(scheduler.add_noise(latents, noise, timesteps), timesteps, text).sample
            loss = F.mse_loss(prediction.float(), noise.float())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(unet.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if device == "hpu":
            bridge.mark_step()
        losses.append(loss.detach())
    return len(losses), torch.stack(losses).mean().item()
