"""The embedded example: a small latent text-to-image model for the handwritten digits that scikit-learn ships.

The digits are "Optical Recognition of Handwritten Digits", by E. Alpaydin and C. Kaynak (UCI, CC BY 4.0).
"""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionPipeline, UNet2DConditionModel
from lightning.pytorch.utilities import rank_zero_info
from PIL import Image
from sklearn.datasets import load_digits
from tokenizers.pre_tokenizers import ByteLevel
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

from ..common.data.cache import cached_folder
from .photos import frame

NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
PROMPTS = [f"a handwritten {name}" for name in NAMES]
SIZE = 16
_VAE_STEPS = 400


@cache
def images() -> tuple[list[Image.Image], list[int]]:
    """1,797 digits of 8 by 8 pixels, dark on white, and their values."""
    digits = load_digits()
    greys = (255 - digits.images * 255 / 16).round().astype(np.uint8)
    return [Image.fromarray(grey).convert("RGB") for grey in greys], digits.target.tolist()


def base_model() -> Path:
    """The folder of a pipeline whose VAE knows digits and whose UNet knows nothing. It is made once and cached."""

    def fill(folder: Path) -> None:
        rank_zero_info("Fitting the example's VAE to the digits. Later runs reuse it.")
        with torch.random.fork_rng([], device_type="cpu"):
            torch.default_generator.manual_seed(0)
            _build().save_pretrained(folder)

    return cached_folder(["digits", _VAE_STEPS], fill)


def _build() -> Any:
    tokenizer = word_tokenizer(" ".join(PROMPTS).split(), length=8)
    # The text encoder stays random. That is enough to tell ten words apart.
    text = CLIPTextConfig(
        vocab_size=len(tokenizer),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=tokenizer.model_max_length,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    unet = UNet2DConditionModel(
        sample_size=SIZE // 4,
        block_out_channels=(32, 64),
        down_block_types=("DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=text.hidden_size,
        attention_head_dim=2,
        norm_num_groups=8,
    )
    scheduler = DDIMScheduler(
        beta_schedule="squaredcos_cap_v2",
        prediction_type="v_prediction",
        timestep_spacing="trailing",
        clip_sample=False,
        steps_offset=1,
    )
    parts = {"text_encoder": CLIPTextModel(text), "tokenizer": tokenizer, "unet": unet, "scheduler": scheduler}
    return StableDiffusionPipeline(
        vae=_fitted_vae(), **parts, safety_checker=None, feature_extractor=None, requires_safety_checker=False
    )


def word_tokenizer(words: list[str], length: int) -> Any:
    """CLIP's tokenizer with merges for these words alone. It spells out any other."""
    letters = sorted(ByteLevel.alphabet())
    tokens, merges = [*letters, *(f"{letter}</w>" for letter in letters)], []
    for word in words:
        pieces = [*word[:-1], f"{word[-1]}</w>"]
        merges += [("".join(pieces[:end]), pieces[end]) for end in range(1, len(pieces))]
    merges = list(dict.fromkeys(merges))
    tokens += [*map("".join, merges), "<|startoftext|>", "<|endoftext|>"]
    return CLIPTokenizer(vocab={token: i for i, token in enumerate(tokens)}, merges=merges, model_max_length=length)


@torch.inference_mode(False)
@torch.enable_grad()
def _fitted_vae() -> Any:
    pixels = torch.stack([frame(image, (SIZE, SIZE))[0] for image in images()[0]]) / 127.5 - 1
    vae = AutoencoderKL(
        block_out_channels=(8, 16, 16),
        down_block_types=("DownEncoderBlock2D",) * 3,
        up_block_types=("UpDecoderBlock2D",) * 3,
        norm_num_groups=4,
        mid_block_add_attention=False,
        sample_size=SIZE,
    )
    optimizer = torch.optim.Adam(vae.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=_VAE_STEPS)
    for _ in range(_VAE_STEPS):
        batch = pixels[torch.randint(len(pixels), (16,))]
        posterior = vae.encode(batch).latent_dist
        loss = F.mse_loss(vae.decode(posterior.sample()).sample, batch) + 2e-5 * posterior.kl().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    with torch.no_grad():
        vae.register_to_config(scaling_factor=1 / vae.encode(pixels[:256]).latent_dist.sample().std().item())
    return vae
