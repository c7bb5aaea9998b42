"""What differs between SD 1.x and 2.x, SDXL and SD3: how text becomes conditioning, and how the denoiser takes it."""

import inspect
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn

from lightning_hpu.utilities import mark_step

from ..common.data.cache import chunks
from .numerics import float32

# `tokens` [batch, length, width] and, from SDXL on, `pooled` [batch, width].
Text = dict[str, Tensor]


class Family:
    """A pipeline of SD 1.x or 2.x, taken apart.

    It is no `nn.Module`, so that its frozen parts stay out of checkpoints, sharding and gradient averaging.
    """

    denoiser_name = "unet"
    is_flow = False

    def __init__(self, pipeline: Any) -> None:
        self.pipeline = pipeline
        self.denoiser = getattr(pipeline, self.denoiser_name)
        self.vae = pipeline.vae
        self.device = torch.device("cpu")
        self.dtype = torch.float32  # of the frozen parts
        self._is_vae_exact = False
        for part in self.frozen_parts():
            part.requires_grad_(False).eval()

    def default(self, argument: str) -> Any:
        """Return the value that a call of the pipeline takes for an argument that is left out."""
        return inspect.signature(self.pipeline.__call__).parameters[argument].default

    def text_encoders(self) -> list[tuple[Any, Any, int]]:
        """Each encoder with its tokenizer and its number of tokens."""
        parts = self.pipeline.components
        pairs = [(parts.get(f"text_encoder{end}"), parts.get(f"tokenizer{end}")) for end in ("", "_2")]
        return [(encoder, tokenizer, tokenizer.model_max_length) for encoder, tokenizer in pairs if encoder is not None]

    def frozen_parts(self) -> list[Any]:
        parts = self.pipeline.components.values()
        return [part for part in parts if isinstance(part, nn.Module) and part is not self.denoiser]

    def place(self, device: torch.device, precision: str) -> None:
        """Move the frozen parts to where the Trainer puts the denoiser, in the type that it gives it."""
        self.device = device
        self.dtype = {"bf16-true": torch.bfloat16, "16-true": torch.float16}.get(precision, torch.float32)
        self._is_vae_exact = precision.startswith("16") and self.vae.config.force_upcast  # it overflows float16
        for part in self.frozen_parts():
            # Diffusers' own `to` warns of any type, and the pipeline's changes the bridge's settings.
            nn.Module.to(part, device, torch.float32 if part is self.vae and self._is_vae_exact else self.dtype)

    def upload(self, tensor: Tensor) -> Tensor:
        """For tensors that nobody writes to afterwards."""
        return tensor.to(self.device, non_blocking=True)

    def end_graph(self) -> None:
        if self.device.type == "hpu":
            mark_step()

    # Sizes

    @property
    def size_step(self) -> int:
        """What an image's height and width must be multiples of."""
        return int(self.pipeline.vae_scale_factor * getattr(self.denoiser.config, "patch_size", 1))

    def native_size(self) -> tuple[int, int]:
        size = self.denoiser.config.sample_size
        height, width = (size, size) if isinstance(size, int) else size
        return height * self.pipeline.vae_scale_factor, width * self.pipeline.vae_scale_factor

    def latent_shape(self, height: int, width: int) -> tuple[int, int, int]:
        factor = self.pipeline.vae_scale_factor
        return self.vae.config.latent_channels, height // factor, width // factor

    # Text

    @torch.no_grad()
    def encode_text(self, texts: Sequence[str]) -> Text:
        """Of one shape whatever the texts. Unlike the pipeline's `encode_prompt`, it never waits for the card."""
        outputs = []
        for encoder, tokenizer, length in self.text_encoders():
            tokens = tokenizer(
                list(texts), padding="max_length", max_length=length, truncation=True, return_tensors="pt"
            )
            outputs.append(self._run_encoder(encoder, tokens))
        # The denoiser's autocast would round them anyway, and a cache of them is half the size.
        kind = self.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else self.dtype
        text = {name: value.to(dtype) for name, value in self._join(outputs, texts).items()}
        self.end_graph()
        return text

    def warn_of_truncation(self, texts: Iterable[str]) -> None:
        cut: Counter[int] = Counter()
        tokenizers = {length: tokenizer for _, tokenizer, length in self.text_encoders()}
        for chunk in chunks(texts, 1000):
            for length, tokenizer in tokenizers.items():
                rows = tokenizer(chunk, max_length=length + 1, truncation=True).input_ids
                cut[length] += sum(len(row) > length for row in rows)
        for length, count in (+cut).items():
            rank_zero_warn(f"A text encoder reads {length} tokens, so it misses the end of {count:,} of the texts.")

    def _run_encoder(self, encoder: Any, tokens: Any) -> Any:
        mask = self.upload(tokens.attention_mask) if getattr(encoder.config, "use_attention_mask", False) else None
        return encoder(self.upload(tokens.input_ids), attention_mask=mask)

    def _join(self, outputs: list[Any], texts: Sequence[str]) -> Text:
        return {"tokens": outputs[0].last_hidden_state}

    # Images

    @torch.no_grad()
    def encode_images(self, pixels: Tensor) -> Tensor:
        """From bytes to the mean and the deviation of the latents: [batch, 2, channels, height, width]."""
        with self._vae_precision():
            posterior = self.vae.encode((pixels.float() / 127.5 - 1).to(self.vae.dtype)).latent_dist
        with float32(self.device):
            shift, scale = self._latent_statistics()
            moments = torch.stack([(posterior.mean.float() - shift) * scale, posterior.std.float() * scale], dim=1)
        moments = moments.to(self.dtype)
        self.end_graph()
        return moments

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        """Pixels in about [-1, 1]."""
        with float32(self.device):
            shift, scale = self._latent_statistics()
            latents = latents / scale + shift
        with self._vae_precision():
            return self.vae.decode(latents.to(self.vae.dtype), return_dict=False)[0].float()

    def _latent_statistics(self) -> tuple[Tensor | float, Tensor | float]:
        return 0.0, self.vae.config.scaling_factor

    def _vae_precision(self) -> AbstractContextManager[None]:
        return float32(self.device) if self._is_vae_exact else nullcontext()

    # The denoiser

    def denoise(self, latents: Tensor, timesteps: Tensor, text: Text, framing: Tensor) -> Tensor:
        """`framing` has a row per image: its original height and width, the crop's top and left, and its final size."""
        dtype = next(self.denoiser.parameters()).dtype
        inputs = self._inputs({name: value.to(dtype) for name, value in text.items()}, framing)
        return self.denoiser(latents.to(dtype), timestep=timesteps, **inputs, return_dict=False)[0].float()

    def _inputs(self, text: Text, framing: Tensor) -> dict[str, Any]:
        return {"encoder_hidden_states": text["tokens"]}


class XLFamily(Family):
    def _run_encoder(self, encoder: Any, tokens: Any) -> Any:
        return encoder(self.upload(tokens.input_ids), output_hidden_states=True)

    def _join(self, outputs: list[Any], texts: Sequence[str]) -> Text:
        tokens, pooled = torch.cat([out.hidden_states[-2] for out in outputs], dim=-1), outputs[-1].text_embeds
        if self.pipeline.config.force_zeros_for_empty_prompt:
            is_empty = self.upload(torch.tensor([not text for text in texts]))
            tokens, pooled = tokens.masked_fill(is_empty[:, None, None], 0), pooled.masked_fill(is_empty[:, None], 0)
        return {"tokens": tokens, "pooled": pooled}

    def _latent_statistics(self) -> tuple[Tensor | float, Tensor | float]:
        config = self.vae.config
        if config.latents_mean is None or config.latents_std is None:
            return super()._latent_statistics()
        mean, std = (self.upload(torch.tensor(row).view(-1, 1, 1)) for row in (config.latents_mean, config.latents_std))
        return mean, config.scaling_factor / std

    def _inputs(self, text: Text, framing: Tensor) -> dict[str, Any]:
        added = {"text_embeds": text["pooled"], "time_ids": framing}
        return {"encoder_hidden_states": text["tokens"], "added_cond_kwargs": added}


class SD3Family(Family):
    denoiser_name = "transformer"
    is_flow = True

    def text_encoders(self) -> list[tuple[Any, Any, int]]:
        t5, tokenizer = self.pipeline.text_encoder_3, self.pipeline.tokenizer_3
        return super().text_encoders() + ([] if t5 is None else [(t5, tokenizer, self.default("max_sequence_length"))])

    def _run_encoder(self, encoder: Any, tokens: Any) -> Any:
        return encoder(self.upload(tokens.input_ids), output_hidden_states=encoder is not self.pipeline.text_encoder_3)

    def _join(self, outputs: list[Any], texts: Sequence[str]) -> Text:
        clips, width = outputs[:2], self.denoiser.config.joint_attention_dim
        clip = torch.cat([out.hidden_states[-2] for out in clips], dim=-1)
        shape = len(texts), self.default("max_sequence_length"), width
        t5 = outputs[2].last_hidden_state if outputs[2:] else clip.new_zeros(shape)
        return {
            "tokens": torch.cat([F.pad(clip, (0, width - clip.shape[-1])), t5], dim=1),
            "pooled": torch.cat([out.text_embeds for out in clips], dim=-1),
        }

    def _latent_statistics(self) -> tuple[Tensor | float, Tensor | float]:
        return self.vae.config.shift_factor, self.vae.config.scaling_factor

    def _inputs(self, text: Text, framing: Tensor) -> dict[str, Any]:
        return {"encoder_hidden_states": text["tokens"], "pooled_projections": text["pooled"]}


FAMILIES = {
    "StableDiffusionPipeline": Family,
    "StableDiffusionXLPipeline": XLFamily,
    "StableDiffusion3Pipeline": SD3Family,
}
