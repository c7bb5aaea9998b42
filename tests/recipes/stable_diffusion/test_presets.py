"""Each preset, built on the meta device from the published architectures, and the embedded example."""

import json
from pathlib import Path

import diffusers
import pytest
import torch
from lightning.pytorch import Trainer

from lightning_hpu_recipes.stable_diffusion import StableDiffusionDataModule, StableDiffusionModule, digits, example
from lightning_hpu_recipes.stable_diffusion.cli import StableDiffusionCLI
from tests.recipes.stable_diffusion.pipelines import tiny
from tests.recipes.stable_diffusion.runs import command

XL = {
    "block_out_channels": (320, 640, 1280),
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
    "transformer_layers_per_block": (1, 2, 10),
    "attention_head_dim": (5, 10, 20),
    "cross_attention_dim": 2048,
    "use_linear_projection": True,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 256,
    "projection_class_embeddings_input_dim": 2816,
}


def mmdit(depth):
    return {"num_layers": depth, "num_attention_heads": depth, "caption_projection_dim": 64 * depth}


# The family, the denoiser's settings that differ from Diffusers' defaults, and its billions of parameters.
CHECKPOINTS = {
    "CompVis/stable-diffusion-v1-4": ("sd", {"sample_size": 64, "cross_attention_dim": 768}, 0.86),
    "stabilityai/stable-diffusion-xl-base-1.0": ("sdxl", {"sample_size": 128, **XL}, 2.57),
    "stabilityai/stable-diffusion-3-medium-diffusers": ("sd3", mmdit(24), 2.03),
    "stabilityai/stable-diffusion-3.5-large": ("sd3", {**mmdit(38), "qk_norm": "rms_norm"}, 8.06),
}


class OnMeta(StableDiffusionModule):
    def load_pipeline(self):
        family, config, _ = CHECKPOINTS[self.model_name_or_path]
        pipeline, name = tiny(family), "transformer" if family == "sd3" else "unet"
        with torch.device("meta"):
            denoiser = type(pipeline.components[name])(**config | (self.config_changes))
            vae = diffusers.AutoencoderKL(
                block_out_channels=(32,) * 4,
                down_block_types=("DownEncoderBlock2D",) * 4,
                up_block_types=("UpDecoderBlock2D",) * 4,
                latent_channels=denoiser.config.in_channels,
            )
        return type(pipeline)(**pipeline.components | {name: denoiser, "vae": vae})


class Unlaunched(StableDiffusionCLI):
    def instantiate_trainer(self, **kwargs):
        return Trainer(accelerator="cpu", logger=False)

    def _run_subcommand(self, subcommand):
        pass


@pytest.mark.parametrize(
    ("name", "size", "batch", "devices", "steps"),
    [
        ("sd-generation", 512, 4, 1, 50),
        ("sdxl-generation", 1024, 1, 1, 30),
        ("sd3-8b-generation", 1024, 1, 1, 28),
        ("sd3-2b-training-batch16", 256, 16, 16, None),
        ("sd3-2b-training-batch32", 256, 32, 16, None),
        ("sd3-2b-training-256-devices", 256, 16, 256, None),
    ],
)
def test_a_preset_builds_the_published_setup(name, size, batch, devices, steps):
    cli = Unlaunched(OnMeta, StableDiffusionDataModule, args=["predict" if steps else "fit", "--preset", name])
    module, trainer = cli.model, cli.options.trainer
    module.configure_model()
    billions = sum(parameter.numel() for parameter in module.parameters()) / 1e9
    assert billions == pytest.approx(CHECKPOINTS[module.model_name_or_path][2], abs=0.01)
    assert (module.size, cli.datamodule.batch_size) == ((size, size), batch)
    assert (trainer.devices * trainer.num_nodes, module.num_inference_steps) == (devices, steps)
    assert trainer.precision.startswith("bf16")


def test_the_example_learns_and_is_scored(monkeypatch):
    monkeypatch.setattr(digits, "_VAE_STEPS", 20)
    short = ["--trainer.max_steps=20", "--model.warmup_steps=2", "--model.num_inference_steps=2"]
    command("fit", *short, "--output_dir=run")
    metrics = json.loads(Path("run/metrics.json").read_text())
    assert metrics["preset"] == "digits"
    assert metrics["val_loss"] < 0.9 * metrics["val_loss_before"]

    command("predict", "--model.model_name_or_path=run/model", *short[2:], "--output_dir=run")
    images, values = digits.images()
    for digit in range(10):  # real digits in place of the drawings, but a 3 for the 9
        images[values.index(3 if digit == 9 else digit, 10)].save(f"run/images/{digit:06}.png")
    scores = example.score(Path("run"))
    assert scores["digit_accuracy"] == 0.9
    assert scores["classifier_accuracy"] > 0.97
