from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_hpu.data.buckets import LengthBuckets

_IGNORED_LABEL = -100


class BucketCollator:
    """Pads a tokenizer's dicts to a few lengths: `DataLoader(rows, 32, collate_fn=BucketCollator(tokenizer, buckets))`.

    A batch is the dict that Transformers' own collators give, so the module needs no change. `label` becomes `labels`.
    Labels that are sequences of whole numbers are padded with -100, and others are stacked.

    Args:
        tokenizer: Gives the padding token and the side to pad on.
        buckets: The lengths of the inputs.
        label_buckets: The lengths of a decoder's labels and inputs. By default, `buckets`.
        pad_values: What to pad further keys with, which have a value for each token.
    """

    def __init__(
        self,
        tokenizer: Any,
        buckets: LengthBuckets | Iterable[int],
        *,
        label_buckets: LengthBuckets | Iterable[int] | None = None,
        pad_values: Mapping[str, float] | None = None,
    ) -> None:
        if tokenizer.pad_token_id is None:
            raise ValueError("The tokenizer has no padding token. Set `tokenizer.pad_token = tokenizer.eos_token`.")
        self._buckets = _as_buckets(buckets)
        self._label_buckets = None if label_buckets is None else _as_buckets(label_buckets)
        self._pads_left = tokenizer.padding_side == "left"
        self._pad_values = {
            **dict.fromkeys(("input_ids", "decoder_input_ids"), tokenizer.pad_token_id),
            **dict.fromkeys(("attention_mask", "decoder_attention_mask", "position_ids", "offset_mapping"), 0),
            "token_type_ids": getattr(tokenizer, "pad_token_type_id", 0),
            "special_tokens_mask": 1,
            **(pad_values or {}),
        }

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        columns = {"labels" if key == "label" else key: [row[key] for row in rows] for key in rows[0]}
        if "input_ids" not in columns:
            raise ValueError(f"The rows have the keys {list(columns)}, but no `input_ids`. Tokenize them first.")
        lengths = [len(ids) for ids in columns["input_ids"]]
        columns.setdefault("attention_mask", [[1] * length for length in lengths])
        return {key: self._collate(key, values, lengths) for key, values in columns.items()}

    def _collate(self, key: str, values: list[Any], lengths: list[int]) -> Any:
        try:
            tensors = [torch.as_tensor(value) for value in values]
        except (TypeError, ValueError, RuntimeError):  # texts and the like
            return values
        if key not in self._pad_values and not (key == "labels" and _are_token_labels(tensors)):
            if len({tensor.shape for tensor in tensors}) > 1:
                raise ValueError(f"`{key}` differs in length from row to row. Pass `pad_values={{{key!r}: ...}}`.")
            return torch.stack(tensors)
        value = self._pad_values.get(key, _IGNORED_LABEL)
        is_target = key == "labels" and (self._label_buckets is not None or list(map(len, tensors)) != lengths)
        if is_target or key.startswith("decoder_"):
            return (self._label_buckets or self._buckets).pad(tensors, value)
        return self._buckets.pad(tensors, value, left=self._pads_left)


def _as_buckets(buckets: LengthBuckets | Iterable[int]) -> LengthBuckets:
    return buckets if isinstance(buckets, LengthBuckets) else LengthBuckets(buckets)


def _are_token_labels(rows: list[Tensor]) -> bool:
    longest = max(rows, key=torch.numel)  # an empty list makes a float tensor
    return longest.dim() == 1 and not longest.is_floating_point()
