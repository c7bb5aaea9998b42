"""Refuses a job that cannot work, before the weights load."""

import math
from typing import Any

from lightning.pytorch.utilities import rank_zero_warn
from transformers import AutoTokenizer

from ..common.errors import RecipeError
from .architecture import context_limits

NEEDS_FILES = (
    "`--model.tensor_parallel` and `fp8_weights` read a model's files, not a checkpoint. Give a run's `model` folder as"
    " `--model.model_name_or_path`."
)


def check_job(module: Any, data: Any, stage: str) -> None:
    config = module.base_config
    if config.is_encoder_decoder:
        raise RecipeError(f"{module.model_name_or_path} is an encoder-decoder model. Use the t5 recipe.")
    cause, context = min(context_limits(config).items(), key=lambda item: item[1], default=("", math.inf))
    _check_adapters(module)
    _check_tokenizer(module, data)
    if stage != "predict":
        if module.tensor_parallel > 1:
            raise RecipeError("`--model.tensor_parallel` is for `predict`. Use a DeepSpeed or FSDP strategy here.")
        if module.fp8_weights:
            raise RecipeError("`--model.fp8_weights` is for `predict`. To train in FP8, use `--trainer.precision fp8`.")
        if (data.max_length or 0) > context:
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
    if module.loads_late and (module.lora_rank or module.model is not None):
        raise RecipeError(NEEDS_FILES)
    lengths = data.prompt_lengths
    if lengths.max() + module.max_new_tokens > context:
        raise RecipeError(
            f"Prompt {lengths.argmax() + 1} has {lengths.max():,} tokens. With {module.max_new_tokens:,} new ones, that"
            f" is beyond the model's context of {context:,} ({cause}). Truncate with `--data.max_input_tokens`, or"
            " lower `--model.max_new_tokens`."
        )


def _check_adapters(module: Any) -> None:
    if (adapter := module.files.adapter) is None:
        if not (module.merge_lora or module.lora_rank):
            raise RecipeError("`--model.merge_lora false` needs `--model.lora_rank`, or an adapter as the model.")
        return
    if module.lora_rank not in (0, getattr(adapter.config, "r", 0)):
        raise RecipeError(f"{module.model_name_or_path} is an adapter, and keeps its rank. Drop `--model.lora_rank`.")


def _check_tokenizer(module: Any, data: Any) -> None:
    """Warn of a tokenizer whose numbers stand for other texts than the model's own."""
    if not data.tokenizer_name_or_path:
        return
    try:
        own = AutoTokenizer.from_pretrained(module.tokenizer_name, trust_remote_code=module.trust_remote_code)
    except (OSError, ValueError, TypeError):  # it has none
        return
    ours, theirs = own.get_vocab().items(), data.tokenizer.get_vocab().items()
    if len(own) > len(own.all_special_tokens) + 1 and 2 * len(ours & theirs) < len(ours):
        rank_zero_warn(
            f"The tokenizer of {data.tokenizer_name_or_path} has another vocabulary than {module.tokenizer_name}, so"
            " the model must learn its tokens anew. To borrow only a chat template, copy its chat_template.jinja into"
            " the model's folder."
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
