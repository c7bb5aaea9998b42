"""What the recipe must know of a model's kind."""

import inspect
from typing import Any

from ..common._internals import is_stateful
from ..common.errors import RecipeError

_ATTENTION = {"full_attention", "sliding_attention", "chunked_attention"}


def takes_positions(model: Any) -> bool:
    """If not, it has ALiBi, which works positions out from a 2D mask."""
    return "position_ids" in inspect.signature(model.forward).parameters and not getattr(model.config, "alibi", False)


def require_supported(model: Any) -> None:
    config = model.config.get_text_config()
    only_attends = not is_stateful(model) and set(_layer_types(config)) <= _ATTENTION
    if not (only_attends and (takes_positions(model) or config.model_type in ("bloom", "falcon"))):
        raise RecipeError(
            f"{config.model_type} models are not supported. This recipe takes BLOOM, and models of attention layers"
            " that accept `position_ids`, such as Llama."
        )


def context_length(config: Any) -> int | None:
    """The most tokens that can all attend to each other. A sliding window is not followed beyond its width."""
    config = config.get_text_config()
    names = ["max_position_embeddings", "seq_length"]
    if set(_layer_types(config)) != {"full_attention"}:
        names += ["sliding_window", "window_size", "attention_chunk_size"]
    return min((limit for name in names if (limit := getattr(config, name, None))), default=None)


def _layer_types(config: Any) -> list[str]:
    return getattr(config, "layer_types", None) or []
