"""The denoising loop, with Diffusers' schedulers as they are.

A scheduler keeps its timesteps and coefficients on the host, so its branches and look-ups never wait for the card, and
its coefficients reach the card as scalar inputs. One graph therefore serves every step of the same kind.
"""

import inspect
from collections.abc import Sequence
from typing import Any, Literal

import diffusers
import torch
from diffusers.pipelines.stable_diffusion_3.pipeline_stable_diffusion_3 import calculate_shift
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor

from ..common.errors import RecipeError
from .families import Family, Text
from .numerics import float32

SchedulerName = Literal["ddim", "ddpm", "pndm", "euler", "euler_ancestral", "dpm_solver++", "flow_matching"]

_CLASSES = {
    "ddim": "DDIMScheduler",
    "ddpm": "DDPMScheduler",
    "pndm": "PNDMScheduler",
    "euler": "EulerDiscreteScheduler",
    "euler_ancestral": "EulerAncestralDiscreteScheduler",
    "dpm_solver++": "DPMSolverMultistepScheduler",
    "flow_matching": "FlowMatchEulerDiscreteScheduler",
}
_SETTINGS: dict[str, dict[str, Any]] = {
    "ddim": {"clip_sample": False},  # the default is meant for pixels, and would clip latents
    "ddpm": {"clip_sample": False},
    "dpm_solver++": {"algorithm_type": "dpmsolver++"},
}
_FOR_FLOW = ("flow_matching", "dpm_solver++")


def choose_scheduler(family: Family, name: SchedulerName | None) -> Any:
    """Return the pipeline's own scheduler, or one of the named kind for the same noise schedule."""
    own = family.pipeline.scheduler
    if name is None:
        return own
    offered = _FOR_FLOW if family.is_flow else [other for other in _CLASSES if other != "flow_matching"]
    if name not in offered:
        raise RecipeError(
            f"The scheduler {name!r} cannot drive a {type(family.pipeline).__name__}."
            f" Choose one of {', '.join(offered)}, or leave `--model.scheduler` out for the checkpoint's own."
        )
    # `from_config` passes over what the file left out, also where the pipeline has since corrected it.
    defaults = inspect.signature(type(own).__init__).parameters
    settings = {key: value for key, value in own.config.items() if key in defaults and value != defaults[key].default}
    if name == "flow_matching":
        settings["shift"] = flow_shift(own)
    elif family.is_flow:
        settings |= {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": flow_shift(own)}
    return getattr(diffusers, _CLASSES[name]).from_config(own.config, **settings | _SETTINGS.get(name, {}))


def flow_shift(scheduler: Any) -> float:
    return float(scheduler.config.flow_shift if scheduler.config.get("use_flow_sigmas") else scheduler.config.shift)


class Sampler:
    """Turns prompts and one seed per image into latents."""

    def __init__(self, family: Family, scheduler: Any, *, size: tuple[int, int], steps: int, guidance: float) -> None:
        self.family, self.scheduler = family, scheduler
        self.size, self.steps, self.guidance = size, steps, guidance
        self._recent: dict[tuple[str, ...], Text] = {}

    def encode(self, prompts: Sequence[str], negative_prompts: Sequence[str]) -> Text:
        """With guidance, the negative prompts' rows come first. Texts that the last call had are not encoded again."""
        groups = [tuple(negative_prompts), tuple(prompts)] if self.guidance > 1 else [tuple(prompts)]
        self._recent = {texts: self._recent.get(texts) or self.family.encode_text(texts) for texts in groups}
        return {name: torch.cat([self._recent[texts][name] for texts in groups]) for name in self._recent[groups[0]]}

    @torch.no_grad()
    def __call__(self, text: Text, seeds: Sequence[int]) -> Tensor:
        """An image gets the noise that Diffusers draws from `torch.Generator().manual_seed(seed)`, on any device."""
        family, scheduler = self.family, self.scheduler
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        options = {"generator": generators} if "generator" in inspect.signature(scheduler.step).parameters else {}
        rows, is_guided = len(text["tokens"]), self.guidance > 1
        with float32(family.device):
            self._rewind()
            noise = randn_tensor((len(seeds), *family.latent_shape(*self.size)), generators, dtype=torch.float32)
            latents = family.upload(noise if family.is_flow else noise * scheduler.init_noise_sigma)
        framing = family.upload(torch.tensor([[*self.size, 0, 0, *self.size]] * rows))
        family.end_graph()

        for timestep in scheduler.timesteps:
            with float32(family.device):
                scaled = latents if family.is_flow else scheduler.scale_model_input(latents, timestep)
                inputs = torch.cat([scaled, scaled]) if is_guided else scaled
            # Uploaded one by one: a row of a table on the card would be a new view, and a new graph, in every step.
            prediction = family.denoise(inputs, family.upload(timestep.repeat(rows)), text, framing)
            family.end_graph()  # steps differ in the scheduler's part, which must not recompile the denoiser
            with float32(family.device):
                if is_guided:
                    unprompted, prompted = prediction.chunk(2)
                    prediction = unprompted + self.guidance * (prompted - unprompted)
                latents = scheduler.step(prediction, timestep, latents, **options, return_dict=False)[0]
            family.end_graph()
        return latents

    def _rewind(self) -> None:
        config, options = self.scheduler.config, {}
        if config.get("use_dynamic_shifting"):
            height, width = (side // self.family.size_step for side in self.size)
            limits = {"base_image_seq_len": 256, "max_image_seq_len": 4096, "base_shift": 0.5, "max_shift": 1.16}
            options["mu"] = calculate_shift(height * width, *(config.get(*limit) for limit in limits.items()))
        self.scheduler.set_timesteps(self.steps, device="cpu", **options)
        if hasattr(self.scheduler, "set_begin_index"):
            self.scheduler.set_begin_index(0)
