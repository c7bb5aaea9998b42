"""Published architectures, written out, so that they can be counted without their weights."""

from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers as T

from lightning_hpu_recipes.stable_diffusion.digits import word_tokenizer


def _sizes(layers: int, width: int, heads: int, inner: int, **more: Any) -> dict[str, Any]:
    names = "num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size"
    return dict(zip(names, (layers, width, heads, inner), strict=True)) | more


def _llama(layers: int, width: int, heads: int, inner: int, key_heads: int, tokens: int = 32000) -> Any:
    sizes = _sizes(layers, width, heads, inner, num_key_value_heads=key_heads, vocab_size=tokens)
    return T.LlamaConfig(**sizes, max_position_embeddings=4096, pad_token_id=0)


_T5 = {"num_layers": 24, "decoder_start_token_id": 0}
_FLAN_XXL = {"d_model": 4096, "d_ff": 10240, "num_heads": 64, "feed_forward_proj": "gated-gelu", **_T5}
CONFIGS = {
    "bert-base-uncased": T.BertConfig(vocab_size=32000),
    "bert-large-uncased-whole-word-masking": T.BertConfig(**_sizes(24, 1024, 16, 4096)),
    "roberta-large": T.RobertaConfig(**_sizes(24, 1024, 16, 4096), max_position_embeddings=514),
    "albert-xxlarge-v1": T.AlbertConfig(),
    "gpt2-xl": T.GPT2Config(n_layer=48, n_embd=1600, n_head=25),
    **dict.fromkeys(("llama-7b", "Llama-2-7b-hf", "LlamaGuard-7b"), _llama(32, 4096, 32, 11008, 32)),
    **dict.fromkeys(("Meta-Llama-3-8B", "Meta-Llama-3.1-8B"), _llama(32, 4096, 32, 14336, 8, 128256)),
    "Qwen2-7B": T.Qwen2Config(**_sizes(28, 3584, 28, 18944), num_key_value_heads=4, vocab_size=152064, pad_token_id=0),
    "CodeLlama-34b-hf": _llama(48, 8192, 64, 22016, 8),
    "Llama-2-70b-hf": _llama(80, 8192, 64, 28672, 8),
    "SmolLM2-135M": _llama(30, 576, 9, 1536, 3, 49152),
    "bloomz-7b1": T.BloomConfig(n_layer=30, hidden_size=4096, n_head=32),
    "bloomz": T.BloomConfig(n_layer=70, hidden_size=14336, n_head=112),
    "t5-3b": T.T5Config(d_model=1024, d_kv=128, d_ff=16384, num_heads=32, **_T5),
    "flan-t5-xxl": T.T5Config(**_FLAN_XXL),
    "vit-base-patch16-224-in21k": T.ViTConfig(num_labels=10),
    "swin-base-patch4-window7-224-in22k": T.SwinConfig(embed_dim=128, depths=[2, 2, 18, 2], num_heads=[4, 8, 16, 32]),
    # Those of `held_out.csv`. Their runs are shorter than any sliding window.
    "gpt-j-6b": T.GPTJConfig(),
    "gpt-neox-20b": T.GPTNeoXConfig(),
    "Mistral-7B-v0.1": T.MistralConfig(sliding_window=None),
    "Mixtral-8x7B-v0.1": T.MixtralConfig(),
    "phi-2": T.PhiConfig(**_sizes(32, 2560, 32, 10240)),
    "gemma-7b": T.GemmaConfig(),
    "gemma-2-9b": T.Gemma2Config(
        **_sizes(42, 3584, 16, 14336), num_key_value_heads=8, layer_types=["full_attention"] * 42
    ),
    "starcoder2-3b": T.Starcoder2Config(),
    "Qwen3-8B": T.Qwen3Config(**_sizes(36, 4096, 32, 12288), num_key_value_heads=8),
    "persimmon-8b-base": T.PersimmonConfig(),
}
CONFIGS["SmolLM2-135M"].tie_word_embeddings = True

_CLIP_L = T.CLIPTextConfig(**_sizes(12, 768, 12, 3072), projection_dim=768)
_CLIP_G = T.CLIPTextConfig(**_sizes(32, 1280, 20, 5120), projection_dim=1280)
_BETAS = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "steps_offset": 1}
_EULER = diffusers.EulerDiscreteScheduler(**_BETAS)  # it cannot be built on the meta device


def _vae(**options: Any) -> Any:
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    return diffusers.AutoencoderKL(block_out_channels=[128, 256, 512, 512], layers_per_block=2, **blocks, **options)


def pipeline(name: str) -> Any:
    """On the default device, with random weights."""
    tokenizer = word_tokenizer(["a"], length=77)
    if name == "stable-diffusion-v1-4":
        unet = diffusers.UNet2DConditionModel(sample_size=64, cross_attention_dim=768)
        parts = _vae(), T.CLIPTextModel(_CLIP_L), tokenizer, unet, diffusers.DDIMScheduler(**_BETAS, clip_sample=False)
        return diffusers.StableDiffusionPipeline(*parts, None, None, requires_safety_checker=False)
    shared = {
        "tokenizer": tokenizer,
        "tokenizer_2": tokenizer,
        "text_encoder_2": T.CLIPTextModelWithProjection(_CLIP_G),
    }
    if name == "stable-diffusion-xl-base-1.0":
        unet = diffusers.UNet2DConditionModel(
            sample_size=128,
            block_out_channels=[320, 640, 1280],
            down_block_types=["DownBlock2D", *["CrossAttnDownBlock2D"] * 2],
            up_block_types=[*["CrossAttnUpBlock2D"] * 2, "UpBlock2D"],
            transformer_layers_per_block=[1, 2, 10],
            attention_head_dim=[5, 10, 20],
            cross_attention_dim=2048,
            use_linear_projection=True,
            addition_embed_type="text_time",
            addition_time_embed_dim=256,
            projection_class_embeddings_input_dim=2816,
        )
        return diffusers.StableDiffusionXLPipeline(
            _vae(), T.CLIPTextModel(_CLIP_L), unet=unet, scheduler=_EULER, **shared
        )
    depth = 38 if name == "stable-diffusion-3.5-large" else 24
    sizes = {"num_layers": depth, "num_attention_heads": depth, "caption_projection_dim": 64 * depth}
    return diffusers.StableDiffusion3Pipeline(
        transformer=diffusers.SD3Transformer2DModel(**sizes, pos_embed_max_size=192),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        vae=_vae(latent_channels=16, shift_factor=0.0609, use_quant_conv=False, use_post_quant_conv=False),
        text_encoder=T.CLIPTextModelWithProjection(_CLIP_L),
        text_encoder_3=T.T5EncoderModel(T.T5Config(**_FLAN_XXL)),
        tokenizer_3=T.T5Tokenizer(vocab=[(piece, -1.0) for piece in ("<pad>", "</s>", "<unk>", "▁", "a")], extra_ids=0),
        **shared,
    )


def write(name: str, folder: Path) -> None:
    """A model's folder without weight files, which is all that `estimate` reads."""
    if name in CONFIGS:
        CONFIGS[name].save_pretrained(folder)
        word_tokenizer(["a"], length=8192).save_pretrained(folder)
        return
    with torch.device("meta"):
        built = pipeline(name)
    built.save_config(folder)
    for part_name, part in built.components.items():
        if isinstance(part, T.PreTrainedModel):
            part.config.save_pretrained(folder / part_name)
        elif hasattr(part, "save_config"):
            part.save_config(folder / part_name)
        elif part is not None:
            part.save_pretrained(folder / part_name)
