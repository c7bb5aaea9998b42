"""Tiny random pipelines of each family, and what Diffusers makes with them."""

import diffusers
import numpy as np
import torch
import transformers
from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker

from lightning_hpu_recipes.stable_diffusion.digits import word_tokenizer

FAMILIES = ["sd", "sdxl", "sd3"]
SIZE = 16
BETAS = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "steps_offset": 1}


def tiny(family):
    """`sd`, `sd2` (v-prediction), `sdxl`, `sd3` or `sd3-16` (its real latent channels), with their usual schedulers."""
    torch.manual_seed(0)
    pipeline = {"sd": _sd, "sd2": lambda: _sd(version=2), "sdxl": _sdxl, "sd3": _sd3, "sd3-16": lambda: _sd3(16)}[
        family
    ]()
    pipeline.set_progress_bar_config(disable=True)
    for part in pipeline.components.values():
        if isinstance(part, torch.nn.Module):
            part.eval()
    return pipeline


def reference(pipeline, prompts, seeds, **options):
    """Images as [batch, height, width, 3] in [0, 1]."""
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]
    return np.asarray(pipeline(prompts, generator=generators, output_type="np", **options).images)


def with_safety_checker(pipeline, threshold):
    """A checker that flags every image at a threshold of -2, and none at 2."""
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.CLIPConfig(vision_config={**vision, "image_size": 8, "patch_size": 4}, projection_dim=8)
    checker = StableDiffusionSafetyChecker(config).eval()
    checker.concept_embeds_weights.fill_(threshold)
    extractor = transformers.CLIPImageProcessor(size={"shortest_edge": 8}, crop_size={"height": 8, "width": 8})
    parts = {**pipeline.components, "safety_checker": checker, "feature_extractor": extractor}
    return diffusers.StableDiffusionPipeline(**parts)


def _tokenizer():
    return word_tokenizer(["a", "red", "cat", "blue", "dog"], length=12)


def _clip(kind):
    tokenizer = _tokenizer()
    ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")}
    sizes = {"hidden_size": 8, "intermediate_size": 16, "projection_dim": 8, "max_position_embeddings": 12}
    return kind(
        transformers.CLIPTextConfig(
            vocab_size=len(tokenizer), num_hidden_layers=2, num_attention_heads=2, **sizes, **ids
        )
    )


def _vae(**options):
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    return diffusers.AutoencoderKL(block_out_channels=(8, 8), norm_num_groups=2, **blocks, **options)


def _unet(**options):
    return diffusers.UNet2DConditionModel(
        sample_size=SIZE // 2,
        block_out_channels=(8, 16),
        down_block_types=("DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        attention_head_dim=2,
        norm_num_groups=2,
        **options,
    )


def _sd(version=1):
    if version == 1:
        scheduler = diffusers.PNDMScheduler(skip_prk_steps=True, **BETAS)
    else:
        scheduler = diffusers.DDIMScheduler(prediction_type="v_prediction", clip_sample=False, **BETAS)
    return diffusers.StableDiffusionPipeline(
        vae=_vae(),
        text_encoder=_clip(transformers.CLIPTextModel),
        tokenizer=_tokenizer(),
        unet=_unet(cross_attention_dim=8, use_linear_projection=version == 2),
        scheduler=scheduler,
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def _sdxl():
    added = {"addition_time_embed_dim": 4, "projection_class_embeddings_input_dim": 6 * 4 + 8}
    return diffusers.StableDiffusionXLPipeline(
        vae=_vae(latents_mean=[0.1, -0.2, 0.3, 0.0], latents_std=[1.0, 0.5, 2.0, 1.5], scaling_factor=0.5),
        text_encoder=_clip(transformers.CLIPTextModel),
        text_encoder_2=_clip(transformers.CLIPTextModelWithProjection),
        tokenizer=_tokenizer(),
        tokenizer_2=_tokenizer(),
        unet=_unet(cross_attention_dim=16, addition_embed_type="text_time", **added),
        scheduler=diffusers.EulerDiscreteScheduler(timestep_spacing="leading", **BETAS),
    )


def _sd3(channels=4):
    pieces = ["<pad>", "</s>", "<unk>", "▁", *"abcdefghijklmnopqrstuvwxyz"]
    t5 = transformers.T5Config(vocab_size=len(pieces), d_model=24, d_kv=4, d_ff=16, num_layers=1, num_heads=1)
    transformer = diffusers.SD3Transformer2DModel(
        sample_size=SIZE // 2,
        in_channels=channels,
        out_channels=channels,
        num_layers=2,
        attention_head_dim=8,
        num_attention_heads=2,
        caption_projection_dim=16,
        joint_attention_dim=24,
        pooled_projection_dim=16,
        pos_embed_max_size=8,
    )
    return diffusers.StableDiffusion3Pipeline(
        transformer=transformer,
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        vae=_vae(
            latent_channels=channels,
            shift_factor=0.06,
            scaling_factor=1.5,
            use_quant_conv=False,
            use_post_quant_conv=False,
        ),
        text_encoder=_clip(transformers.CLIPTextModelWithProjection),
        text_encoder_2=_clip(transformers.CLIPTextModelWithProjection),
        text_encoder_3=transformers.T5EncoderModel(t5),
        tokenizer=_tokenizer(),
        tokenizer_2=_tokenizer(),
        tokenizer_3=transformers.T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0),
    )
