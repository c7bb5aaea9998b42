"""Reading and writing Diffusers' folders."""

import copy
import os
from pathlib import Path
from typing import Any
from unittest.mock import patch

import diffusers
import torch
from diffusers import DiffusionPipeline
from torch import Tensor

from ..common._internals import config_keys
from ..common.errors import RecipeError
from . import lora
from .families import FAMILIES, Family


def load_pipeline(source: str, *, new_denoiser: dict[str, Any] | None = None, **options: Any) -> Any:
    """With `new_denoiser`, the denoiser gets random weights, and those changes to its configuration."""
    folder = Path(source)
    if folder.is_file():
        raise RecipeError(
            f"{source} is one file, and this recipe reads Diffusers' folders. Convert it with your pipeline class's"
            " `from_single_file(FILE).save_pretrained(FOLDER)`."
        )
    has_lora = any((folder / name).is_file() for name in (lora.DIFFUSERS_FILE, lora.PEFT_CONFIG))
    if has_lora and not (folder / DiffusionPipeline.config_name).exists():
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
        if "sample_size" in new_denoiser:  # the pipeline would take a small one for a mistake in an old file
            config.pop("_diffusers_version", None)
        parts[family.denoiser_name] = kind.from_config(config, **new_denoiser)
    # On CUDA, Transformers would download hub kernels, which are code. Diffusers cannot pass `use_kernels` on.
    with patch.dict(os.environ, USE_HUB_KERNELS="NO"):
        try:
            return DiffusionPipeline.from_pretrained(source, **options, **parts)
        except ValueError as error:
            if options.get("variant") and "variant" in str(error):
                raise RecipeError(f"{source} has no weights for `--model.variant {options['variant']}`.") from None
            raise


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
