import itertools
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_warn
from PIL import Image
from torch import Tensor, nn
from typing_extensions import override

from lightning_hpu.data import StaticBatch
from lightning_hpu.utilities import gather_state_dict

from ..common.arguments import plain
from ..common.errors import RecipeError
from ..common.module import RecipeModule
from . import digits, lora, pictures, pipelines
from .data import StableDiffusionDataModule
from .families import Family, Text
from .numerics import keep_timesteps_exact
from .objective import Objective
from .sampling import Sampler, SchedulerName, choose_scheduler

_SAMPLE_IMAGES = 4
_WEIGHTS = {"state_dict", "current_model_state"}  # in a checkpoint; `WeightAveraging` adds the second


class StableDiffusionModule(RecipeModule):
    """SD 1.x, 2.x, SDXL or SD3. Without `model_name_or_path` it is a small untrained model for handwritten digits.

    `model` is the denoiser. The frozen VAE and text encoders are in `family.pipeline`, and in no checkpoint.

    Args:
        variant: Which of a checkpoint's weight files to read, such as fp16.
        lora_weights: LoRA weights to merge into the model: a folder, a file or a hub name, or a list of them.
        lora_scale: Their strength: one number, or one for each.
        height: Of the images, in training and in generation. By default, the checkpoint's.
        width: Likewise.
        scheduler: By default, the checkpoint's.
        num_inference_steps: By default, as in Diffusers: 50, and 28 for SD3.
        guidance_scale: 1 or less turns guidance off. By default, as in Diffusers: 7.5, 5 for SDXL, 7 for SD3.
        negative_prompt: What guidance steers away from.
        safety_checker: Whether the checkpoint's safety checker, if it has one, blacks out what it flags.
        from_scratch: Start the denoiser from random weights. The VAE and the text encoders keep theirs.
        config: With `from_scratch`, changes to the denoiser's configuration, such as `{"num_layers": 12}`.
        lora_rank: Train LoRA weights of this rank, instead of the whole denoiser.
        lora_alpha: By default, the rank.
        lora_targets: The names of the layers that get LoRA weights. By default, the attention's projections.
        snr_gamma: Weight a UNet's loss by Min-SNR with this cap; 5 is usual.
        sample_prompts: Drawn at each validation. By default, the first four validation captions.
    """

    # SD3's table of positions never changes. Its 226 MB would be broadcast in every step.
    _ddp_params_and_buffers_to_ignore = ("model.pos_embed.pos_embed",)

    def __init__(
        self,
        model_name_or_path: str | None = None,
        *,
        variant: str | None = None,
        lora_weights: str | list[str] | None = None,
        lora_scale: float | list[float] = 1.0,
        height: int | None = None,
        width: int | None = None,
        scheduler: SchedulerName | None = None,
        num_inference_steps: int | None = None,
        guidance_scale: float | None = None,
        negative_prompt: str = "",
        safety_checker: bool = True,
        from_scratch: bool = False,
        config: dict[str, Any] | None = None,
        lora_rank: int | None = None,
        lora_alpha: float | None = None,
        lora_targets: list[str] | None = None,
        snr_gamma: float | None = None,
        sample_prompts: list[str] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(model_name_or_path, **kwargs)
        if any(
            n is not None and n <= 0 for n in (height, width, num_inference_steps, lora_rank, lora_alpha, snr_gamma)
        ):
            raise RecipeError(
                "`--model.height`, `width`, `num_inference_steps`, `lora_rank`, `lora_alpha` and `snr_gamma` must be"
                " above 0."
            )
        if config and not from_scratch:
            raise RecipeError(
                "Trained weights do not fit a changed `--model.config`. Pass `--model.from_scratch true`."
            )
        if lora_rank and (from_scratch or lora_weights):
            raise RecipeError(
                "New LoRA weights fit only the model that `--model.model_name_or_path` names. Drop `--model.lora_rank`,"
                " or `from_scratch` and `lora_weights`."
            )
        if (lora_alpha or lora_targets) and not lora_rank:
            raise RecipeError("`--model.lora_alpha` and `lora_targets` need `--model.lora_rank`.")
        self.variant, self.lora_weights, self.height, self.width = variant, plain(lora_weights), height, width
        self._loras = lora.pair_up(self.lora_weights, lora_scale)
        self.scheduler, self.num_inference_steps, self.guidance_scale = scheduler, num_inference_steps, guidance_scale
        self.negative_prompt, self.safety_checker, self.sample_prompts = negative_prompt, safety_checker, sample_prompts
        self.from_scratch, self.config_changes, self.snr_gamma = from_scratch, config or {}, snr_gamma
        self.lora_rank, self.lora_alpha, self.lora_targets = lora_rank, lora_alpha, lora_targets
        self._sample_text: Text | None = None

    def load_pipeline(self) -> Any:
        """Override this to supply a Diffusers pipeline in another way."""
        return pipelines.load_pipeline(
            str(Path(self.model_name_or_path).expanduser() if self.model_name_or_path else digits.base_model()),
            new_denoiser=self.config_changes if self.from_scratch else None,
            variant=self.variant,
            **({"trust_remote_code": True} if self.trust_remote_code else {}),
        )

    @cached_property
    def family(self) -> Family:
        located = [(one, lora.locate(one)) for one in self._loras]  # first, since the model takes long to load
        family = pipelines.take_apart(self.load_pipeline())
        lora.merge(family, located)
        return family

    @cached_property
    def size(self) -> tuple[int, int]:
        (height, width), step = self.family.native_size(), self.family.size_step
        height, width = self.height or height, self.width or width
        if height % step or width % step:
            raise RecipeError(f"`--model.height` and `width` must be multiples of {step}, not {height} and {width}.")
        return height, width

    @cached_property
    def objective(self) -> Objective:
        return Objective(self.family, self.snr_gamma)

    @override
    def setup(self, stage: str) -> None:
        """Here, since `configure_model` would make the schedulers' tables on the device, and shard the frozen parts."""
        family, data = self.family, self.datamodule
        self.sampler = Sampler(
            family,
            choose_scheduler(family, self.scheduler),
            size=self.size,
            steps=self.num_inference_steps or family.default("num_inference_steps"),
            guidance=family.default("guidance_scale") if self.guidance_scale is None else self.guidance_scale,
        )
        if self.model is None:
            self.model = self.build_model().train()
        family.place(self.trainer.strategy.root_device, self.trainer.precision)
        if family.device.type == "cuda":  # a Gaudi's compiler chooses layouts itself
            layout = torch.channels_last if stage == "predict" else torch.contiguous_format
            self.model.to(memory_format=layout)
        if isinstance(data, StableDiffusionDataModule) and self.trainer.is_global_zero:
            split: Any = {"fit": "train", "validate": "validation"}.get(stage, stage)
            family.warn_of_truncation(data.texts(split))

    @override
    def build_model(self) -> nn.Module:
        denoiser = self.family.denoiser
        keep_timesteps_exact(denoiser)
        denoiser.requires_grad_(True)
        if self.lora_rank:
            lora.add_new(self.family, self.lora_rank, self.lora_alpha, self.lora_targets)
        if self.gradient_checkpointing:
            denoiser.enable_gradient_checkpointing()
        return denoiser

    @override
    def teardown(self, stage: str) -> None:
        self._sample_text = None
        for part in self.family.frozen_parts():
            part.cpu()

    # Training

    @override
    def on_fit_start(self) -> None:
        if isinstance(data := self.datamodule, StableDiffusionDataModule):
            data.fill_caches()
            if data.cache_text:
                with self.trainer.precision_plugin.forward_context():
                    self._sample_text = self._encode_sample_prompts()
                for encoder, _, _ in self.family.text_encoders():
                    encoder.cpu()

    @override
    def losses(self, batch: StaticBatch) -> tuple[Tensor, Tensor]:
        data = batch.data
        moments = data["moments"] if "moments" in data else self.family.encode_images(data["pixels"])
        text = data["text"] if "text" in data else self.family.encode_text(data["caption"])
        losses = self.objective(moments, text, data["framing"], data["seed"])
        return losses, torch.ones_like(losses)

    @override
    def validation_step(self, batch: StaticBatch, batch_idx: int) -> None:
        super().validation_step(batch, batch_idx)
        # Within a step and on every rank, as a sharded denoiser needs it.
        if batch_idx == 0 and not self.trainer.sanity_checking and (count := len(self._sample_prompts)):
            self.family.end_graph()
            images, _ = self.draw(self._sample_text or self._encode_sample_prompts(), list(range(count)))
            pictures.log_samples(self.trainer, images)

    @cached_property
    def _sample_prompts(self) -> list[str]:
        if self.sample_prompts is not None or not isinstance(self.datamodule, StableDiffusionDataModule):
            return self.sample_prompts or []
        return list(itertools.islice(self.datamodule.texts("validation"), _SAMPLE_IMAGES))

    def _encode_sample_prompts(self) -> Text:
        prompts = self._sample_prompts
        return self.sampler.encode(prompts, [self.negative_prompt] * len(prompts)) if prompts else {}

    @override
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        for key in _WEIGHTS & checkpoint.keys() if self.lora_rank else ():
            checkpoint[key] = {name: weight for name, weight in checkpoint[key].items() if ".lora_" in name}

    @override
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        for key in _WEIGHTS & checkpoint.keys() if self.lora_rank else ():
            frozen = {name: weight for name, weight in self.state_dict().items() if ".lora_" not in name}
            checkpoint[key] = frozen | checkpoint[key]

    @override
    def export(self, folder: str | Path) -> None:
        """Write the pipeline, or the LoRA weights alone. Call it on every rank."""
        weights = gather_state_dict(self.model)
        if self.trainer.is_global_zero:
            (lora.save if self.lora_rank else pipelines.save_pipeline)(self.family, weights, Path(folder))

    # Generation

    @override
    def on_predict_start(self) -> None:
        if not (self.model_name_or_path or self.trainer.global_step or self.trainer.ckpt_path):
            rank_zero_warn("Without `--model.model_name_or_path`, the example's model draws noise until it is trained.")

    def draw(self, text: Text, seeds: list[int]) -> tuple[list[Image.Image], list[bool]]:
        """The images for what `sampler.encode` gave, and whether the safety checker blacked each out."""
        pixels = self.family.decode(self.sampler(text, seeds)).cpu()
        return pictures.develop(self.family, pixels, check=self.safety_checker)

    @override
    def predict_step(self, batch: StaticBatch, batch_idx: int) -> dict[int, dict[str, Any]]:
        """By position: the `image`, and what it was drawn from."""
        data, sampler = batch.data, self.sampler
        negatives = [text or self.negative_prompt for text in data["negative_prompt"]]
        images, flags = self.draw(sampler.encode(data["prompt"], negatives), data["seed"])
        return {
            data["position"][row]: {
                "image": images[row],
                "prompt": data["prompt"][row],
                "negative_prompt": negatives[row],
                "seed": data["seed"][row],
                "scheduler": type(sampler.scheduler).__name__,
                "num_inference_steps": sampler.steps,
                "guidance_scale": sampler.guidance,
                "flagged": flags[row],
            }
            for row in range(batch.size)
        }
