"""What holds for the arguments of every recipe: paths are text, and numbers have limits."""

import math
import os
from collections.abc import Mapping
from typing import Any

from .errors import RecipeError

_LIMITS = {
    256: "num_workers",
    1024: "num_beams num_hidden_layers num_layers source_buckets target_buckets tensor_parallel",
    10_000: "num_inference_steps latency_runs",
    16_384: "height width lora_rank num_nodes",
    65_536: """batch_size accumulate_grad_batches images_per_prompt num_return_sequences hidden_size
        num_attention_heads""",
    2**20: """max_length max_source_length max_target_length max_input_tokens max_new_tokens bucket_size
        intermediate_size max_position_embeddings no_repeat_ngram_size min_length min_new_tokens""",
    2**22: "vocab_size top_k",
    2**32 - 1: "seed_everything skip_rows warmup_steps max_samples",
}
LIMITS = {name: limit for limit, names in _LIMITS.items() for name in names.split()}


def plain(value: Any) -> Any:
    """A checkpoint that holds a `Path` would not open with `weights_only=True`."""
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def check_numbers(options: Mapping[str, Any], prefix: str = "") -> None:
    for name, value in options.items():
        if isinstance(value, Mapping):
            check_numbers(value, f"{prefix}{name}.")
        elif isinstance(value, float) and not math.isfinite(value):
            raise RecipeError(f"`--{prefix}{name}` must be a finite number, but it is {value}.")
        elif isinstance(value, int | float) and value > LIMITS.get(name, math.inf):
            raise RecipeError(f"`--{prefix}{name}` is at most {LIMITS[name]:,}, but it is {value:,}.")


def keep_plain(owner: Any, prefix: str) -> None:
    """For a module or a data module that has just saved its arguments."""
    check_numbers(owner.hparams, prefix)
    owner.hparams.update({name: plain(value) for name, value in owner.hparams.items()})
