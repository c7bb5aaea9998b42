"""Refuses a job that cannot work, before the weights load."""

import math
from typing import Any

from ..common.errors import RecipeError
from . import lora
from .architecture import context_limits


def check_job(module: Any, data: Any, stage: str) -> None:
    config = module.base_config
    if config.is_encoder_decoder:
        raise RecipeError(f"{module.model_name_or_path} is an encoder-decoder model. Use the t5 recipe.")
    cause, context = min(context_limits(config).items(), key=lambda item: item[1], default=("", math.inf))
    _check_adapters(module, stage)
    if stage != "predict":
        if module.tensor_parallel > 1:
            raise RecipeError("`--model.tensor_parallel` is for `predict`. Use a DeepSpeed or FSDP strategy here.")
        if module.fp8_weights:
            raise RecipeError("`--model.fp8_weights` is for `predict`. To train in FP8, use `--trainer.precision fp8`.")
        if data.max_length > context:
            raise RecipeError(
                f"`--data.max_length` is {data.max_length}, beyond the model's context of {context} ({cause})."
            )
        return
    if getattr(data.trainer.strategy, "shards_weights", False):
        raise RecipeError("`predict` splits a model with `--model.tensor_parallel`. Leave `--trainer.strategy` out.")
    if module.tensor_parallel > 1:
        _check_split(module, data.trainer, config.get_text_config())
    if module.fp8_weights:
        _check_fp8(data.trainer)
    if module.loads_late and (module.lora_rank or module.model is not None or data.trainer.ckpt_path):
        raise RecipeError(
            "`--model.tensor_parallel` and `fp8_weights` read a model's files, not a checkpoint. Give a"
            " run's `model` folder as `--model.model_name_or_path`."
        )
    lengths = data.prompt_lengths
    if lengths.max() + module.max_new_tokens > context:
        raise RecipeError(
            f"Prompt {lengths.argmax() + 1} has {lengths.max():,} tokens. With {module.max_new_tokens:,} new ones, that"
            f" is beyond the model's context of {context:,} ({cause}). Truncate with `--data.max_input_tokens`, or"
            " lower `--model.max_new_tokens`."
        )


def _check_adapters(module: Any, stage: str) -> None:
    config = module.adapter_config
    if config is None:
        if not (module.merge_lora or module.lora_rank):
            raise RecipeError("`--model.merge_lora false` needs `--model.lora_rank`, or an adapter as the model.")
        return
    if module.lora_rank not in (0, getattr(config, "r", 0)):
        raise RecipeError(f"{module.model_name_or_path} is an adapter, and keeps its rank. Drop `--model.lora_rank`.")
    if not lora.is_plain(config) and (stage == "fit" or module.shards_weights):
        raise RecipeError(
            f"{module.model_name_or_path} holds more than LoRA weights of linear layers, so it can be neither trained"
            " nor sharded here. Merge it with PEFT's `merge_and_unload`, and give the result as the model."
        )


def _check_split(module: Any, trainer: Any, config: Any) -> None:
    size, ranks = module.tensor_parallel, trainer.world_size
    if ranks % size:
        raise RecipeError(
            f"`--model.tensor_parallel {size}` needs {size} devices or a multiple of that, but the run has {ranks}."
            " Set `--trainer.devices`."
        )
    if size > (heads := getattr(config, "num_key_value_heads", None) or config.num_attention_heads):
        raise RecipeError(f"The model has {heads} key-value heads, so `--model.tensor_parallel` is at most {heads}.")


def _check_fp8(trainer: Any) -> None:
    if (device := trainer.strategy.root_device.type) != "hpu":
        raise RecipeError(f"`--model.fp8_weights` needs a Gaudi 2 or a later card, but the device is {device}.")
    if trainer.precision not in ("bf16-true", "32-true"):
        raise RecipeError("`--model.fp8_weights` goes with `--trainer.precision bf16-true`, or with `32-true`.")
