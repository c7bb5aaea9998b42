"""The loss of each token, without the logits of all tokens at once. They outweigh a small model's other activations."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..common.tensors import IGNORED, token_losses

_LEAST_TOKENS = 512  # of a chunk; fewer would leave the matrix engine waiting for the head's weight
# Their logits are what the head gives for the last hidden state, at most capped. Other models may scale them.
PLAIN_HEADS = {
    *("bloom", "falcon", "gemma", "gemma2", "gemma3_text", "gpt2", "gpt_neox", "gpt_oss", "llama", "mistral"),
    *("mixtral", "olmo2", "phi", "phi3", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "smollm3", "starcoder2"),
}


def causal_losses(model: Any, inputs: dict[str, Any], labels: Tensor) -> tuple[Tensor, Tensor]:
    """As `token_losses`. The head runs on some tokens at a time, and again in the backward pass."""
    # A chunk's logits then take half the memory of the head's gradient, which each chunk writes anyway.
    size = max(_LEAST_TOKENS, model.config.get_text_config().hidden_size // 2)
    if labels.numel() <= size or model.config.model_type not in PLAIN_HEADS:
        return token_losses(model(**inputs, use_cache=False).logits, labels)
    head, cap = model.get_output_embeddings(), getattr(model.config, "final_logit_softcapping", None)

    def of_chunk(hidden: Tensor, targets: Tensor) -> Tensor:
        logits = head(hidden)
        return token_losses(torch.tanh(logits / cap) * cap if cap else logits, targets)[0]

    states = model.base_model(**inputs, use_cache=False).last_hidden_state.flatten(0, 1)[None]
    chunks = zip(states.split(size, 1), labels.view(1, -1).split(size, 1), strict=True)
    losses = [checkpoint(of_chunk, *chunk, use_reentrant=False, preserve_rng_state=False) for chunk in chunks]
    return torch.cat(losses, 1).view_as(labels), labels != IGNORED
