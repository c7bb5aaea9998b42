"""What the recipe must know of a model's kind."""

import inspect
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import transformers
from packaging.version import Version
from torch import Tensor

from ..common._internals import is_stateful, use_experts
from ..common.errors import RecipeError
from ..common.tensors import additive_mask

# The plugin's implementation of experts, whose shapes do not depend on the routing.
STATIC_EXPERTS = "lightning_hpu"

_ATTENTION = {"full_attention", "sliding_attention", "chunked_attention"}
_NOT_EXACT = {
    # They count positions from behind the padding token.
    *("camembert", "data2vec-text", "roberta", "roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl", "xmod"),
    # They keep no cache of the usual kind, or do not follow a given mask.
    *("blt", "dory", "moshi", "openai-gpt", "reformer", "whisper", "xlm"),
}
# These differ from `generate` or from plain training in Transformers 5.0, and are known to agree in 5.27.
NEED_NEWER_TRANSFORMERS = (
    {"doge", "gemma3n_text", "phimoe", "xglm"} if Version(transformers.__version__) < Version("5.27") else set()
)
# Their windows are followed at any length. Those of other models are followed up to their width.
WITH_WINDOWS = {
    *("afmoe", "cohere2", "cwm", "doge", "dots1", "exaone4", "gemma2", "gemma3_text", "gemma3n_text", "gemma4_text"),
    *("gpt_oss", "ministral", "ministral3", "mistral", "mixtral", "olmo3", "phi3", "phimoe", "qwen2", "qwen2_moe"),
    *("qwen3", "qwen3_moe", "smollm3", "starcoder2", "vaultgemma"),
}


def has_alibi(config: Any) -> bool:
    """Such a model works positions out from a 2D mask, so it takes no mask between documents."""
    return config.model_type == "bloom" or bool(getattr(config, "alibi", False))


def takes_positions(model: Any) -> bool:
    return "position_ids" in inspect.signature(model.forward).parameters and not has_alibi(model.config)


def require_supported(model: Any) -> None:
    config = model.config.get_text_config()
    if config.model_type in NEED_NEWER_TRANSFORMERS:
        raise RecipeError(f"{config.model_type} models would not be exact here. Install Transformers 5.27 or newer.")
    only_attends = not is_stateful(model) and _layer_types(config) <= _ATTENTION
    if config.model_type in _NOT_EXACT or not (only_attends and (takes_positions(model) or has_alibi(config))):
        raise RecipeError(
            f"{config.model_type} models are not supported: their results would not be exact in fixed shapes. This"
            " recipe takes BLOOM, and most models of attention layers that accept `position_ids`, such as Llama."
        )


def configs_of_experts(model: Any) -> list[Any]:
    """List the configs that choose how the model's experts run. Those that hold FP8 take no implementation of ours."""
    layers = [part for part in model.modules() if "is_transposed" in vars(part) and part.down_proj.element_size() > 1]
    return list({id(layer.config): layer.config for layer in layers}.values())


@contextmanager
def static_experts(configs: Iterable[Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for config in configs:
            stack.callback(use_experts, config, use_experts(config, STATIC_EXPERTS))
        yield


def context_length(config: Any) -> int | None:
    return min(context_limits(config).values(), default=None)


def context_limits(config: Any) -> dict[str, int]:
    """The lengths past which a row's result would depend on its neighbours or be wrong, by their cause."""
    config = config.get_text_config()
    names = ["max_position_embeddings", "seq_length", "window_size"]
    if config.model_type not in WITH_WINDOWS and _layer_types(config) != {"full_attention"}:
        names += ["sliding_window", "attention_chunk_size"]
    limits = {name: getattr(config, name, None) for name in names}
    if getattr(config, "attn_temperature_tuning", False):
        limits["floor_scale"] = config.floor_scale - 1
    rope = getattr(config, "rope_parameters", None) or {}
    for settings in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        # Past this length, positions are scaled by the longest row of the batch.
        if settings.get("rope_type") == "longrope" or settings.get("llama_4_scaling_beta"):
            limits[f"{settings.get('rope_type')} positions"] = settings["original_max_position_embeddings"]
    return {name: limit for name, limit in limits.items() if isinstance(limit, int) and limit > 0}


def attention_mask(model: Any, is_visible: Tensor, queries: Tensor, keys: Tensor) -> Tensor | dict[str, Tensor]:
    """`is_visible` is [rows, queries, keys]. The positions of the queries and the keys broadcast to that."""
    config = model.config.get_text_config()
    kinds = _layer_types(config) if config.model_type in WITH_WINDOWS else {"full_attention"}
    masks = {}
    for kind in sorted(kinds):
        within = is_visible
        if kind == "sliding_attention":
            within = is_visible & (keys > queries - config.sliding_window)
        masks[kind] = additive_mask(within[:, None], model.dtype)
    return masks if len(masks) > 1 else masks.popitem()[1]


def _layer_types(config: Any) -> set[str]:
    has_window = getattr(config, "sliding_window", None)
    return set(getattr(config, "layer_types", None) or ["sliding_attention" if has_window else "full_attention"])
