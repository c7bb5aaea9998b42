"""Reading and writing Diffusers' folders and LoRA weights."""

import copy
import os
from pathlib import Path
from typing import Any
from unittest.mock import patch

import diffusers
import torch
from diffusers import DiffusionPipeline
from peft import LoraConfig
from peft.utils import get_peft_model_state_dict
from torch import Tensor

from ..common._internals import config_keys
from ..common.errors import RecipeError
from .families import FAMILIES, Family

_LORA_FILE = "pytorch_lora_weights.safetensors"
_ATTENTION = ["to_q", "to_k", "to_v", "to_out.0", "add_q_proj", "add_k_proj", "add_v_proj", "to_add_out"]


def load_pipeline(source: str, *, new_denoiser: dict[str, Any] | None = None, **options: Any) -> Any:
    """With `new_denoiser`, the denoiser gets random weights, and those changes to its configuration."""
    folder = Path(source)
    if folder.is_file():
        raise RecipeError(
            f"{source} is one file, and this recipe reads Diffusers' folders. Convert it with your pipeline class's"
            " `from_single_file(FILE).save_pretrained(FOLDER)`."
        )
    if (folder / _LORA_FILE).is_file() and not (folder / DiffusionPipeline.config_name).exists():
        raise RecipeError(
            f"{source} holds LoRA weights alone. Pass it as `--model.lora_weights`, and the model that they were"
            " trained on as `--model.model_name_or_path`."
        )
    index = DiffusionPipeline.load_config(source)
    family = _family_named(index["_class_name"])
    parts = {name: None for name, kind in index.items() if kind == [None, None]}  # such as SD3's T5, left out
    if new_denoiser is not None:
        kind = getattr(diffusers, index[family.denoiser_name][1])
        config = kind.load_config(source, subfolder=family.denoiser_name)
        if unknown := sorted(new_denoiser.keys() - config_keys(kind)):
            raise RecipeError(f"`--model.config` sets {unknown}, which a {kind.__name__} does not have.")
        parts[family.denoiser_name] = kind.from_config(config, **new_denoiser)
    # On CUDA, Transformers would download hub kernels, which are code. Diffusers cannot pass `use_kernels` on.
    with patch.dict(os.environ, USE_HUB_KERNELS="NO"):
        return DiffusionPipeline.from_pretrained(source, **options, **parts)


def take_apart(pipeline: Any) -> Family:
    family = _family_named(type(pipeline).__name__)(pipeline)
    config = family.denoiser.config
    if config.in_channels != family.vae.config.latent_channels or config.get("time_cond_proj_dim"):
        raise RecipeError(
            "This checkpoint's denoiser takes more than latents and text (a mask, a depth map or an embedded guidance"
            " scale). Choose a plain text-to-image checkpoint."
        )
    return family


def _family_named(name: str) -> type[Family]:
    if name not in FAMILIES:
        raise RecipeError(f"The checkpoint is a {name}, and this recipe runs {', '.join(FAMILIES)}.")
    return FAMILIES[name]


def merge_lora(pipeline: Any, source: str) -> None:
    """Add LoRA weights into the model's own, so that they cost nothing per step."""
    pipeline.load_lora_weights(source)
    if not pipeline.get_list_adapters():
        raise RecipeError(f"No weight in {source} fits a {type(pipeline).__name__}. It was trained on another model.")
    pipeline.fuse_lora()
    pipeline.unload_lora_weights()


def add_lora(family: Family, rank: int, alpha: float | None, targets: list[str] | None) -> None:
    config = LoraConfig(r=rank, lora_alpha=alpha or rank, target_modules=targets or _ATTENTION)
    family.denoiser.requires_grad_(False)
    family.denoiser.add_adapter(config)


def save_lora(family: Family, weights: dict[str, Tensor], folder: Path) -> None:
    """Write the adapter among the denoiser's `weights`, with its settings, as `load_lora_weights` reads it."""
    name, denoiser = family.denoiser_name, family.denoiser
    options = {
        f"{name}_lora_layers": get_peft_model_state_dict(denoiser, weights),
        f"{name}_lora_adapter_metadata": denoiser.peft_config["default"].to_dict(),
    }
    family.pipeline.save_lora_weights(folder, **options)


def save_pipeline(family: Family, weights: dict[str, Tensor], folder: Path) -> None:
    """Write the whole pipeline, with `weights` for a denoiser whose own may be spread over ranks."""
    with torch.device("meta"):
        denoiser = type(family.denoiser).from_config(family.denoiser.config)
    denoiser.load_state_dict(weights, assign=True)
    pipeline = copy.copy(family.pipeline)
    setattr(pipeline, family.denoiser_name, denoiser)
    homes = {part: part.device for part in family.frozen_parts()}
    for part in homes:
        part.cpu()
    pipeline.save_pretrained(folder)
    for part, device in homes.items():
        part.to(device)
