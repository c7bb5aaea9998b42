"""Decoding that reads each cached key once.

When compiled, and in its earlier releases always, Transformers copies a masked key for each head that shares it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface

from ..common._internals import attention_of, use_attention

_NAME = "lightning_hpu_grouped_sdpa"
_STOCK = AttentionInterface()["sdpa"]


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> Any:
    """The heads that share a key are taken as so many queries of one head."""
    rows, heads, queries, width = query.shape
    is_plain = attention_mask is not None and attention_mask.shape[1] == 1 and options.get("position_bias") is None
    if queries > 1 or not is_plain:
        return _STOCK(module, query, key, value, attention_mask, **options)
    grouped = query.reshape(rows, key.shape[1], -1, width)
    output = F.scaled_dot_product_attention(grouped, key, value, attention_mask, scale=options.get("scaling"))
    return output.reshape(rows, 1, heads, -1), None


AttentionInterface.register(_NAME, _attend)


def shares_keys(model: Any) -> bool:
    config = model.config
    is_grouped = (getattr(config, "num_key_value_heads", None) or 0) not in (
        0,
        getattr(config, "num_attention_heads", 0),
    )
    return is_grouped and attention_of(config) == "sdpa" and model.is_backend_compatible()


@contextmanager
def grouped(model: Any) -> Iterator[None]:
    use_attention(model.config, _NAME)
    try:
        yield
    finally:
        use_attention(model.config, "sdpa")
