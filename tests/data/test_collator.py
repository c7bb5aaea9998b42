from types import SimpleNamespace

import pytest
import torch
from transformers import DataCollatorForTokenClassification

from lightning_hpu.data import BucketCollator
from tests.recipes import tiny

PADDING = SimpleNamespace(pad_token_id=9, padding_side="right")


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_batch_is_that_of_transformers_at_the_buckets_length(side):
    tokenizer = tiny.make_model("bert")[1]
    tokenizer.padding_side = side
    rows = [dict(tokenizer(text)) for text in ("w1", "w1 w2 w3 w4")]
    rows = [{**row, "labels": list(range(len(row["input_ids"])))} for row in rows]
    expected = DataCollatorForTokenClassification(tokenizer, "max_length", 32)(rows)
    torch.testing.assert_close(BucketCollator(tokenizer, [2, 32, 64])(rows), dict(expected))


def test_labels_of_rows_are_stacked_and_texts_are_kept():
    rows = [{"input_ids": [1], "label": 1, "id": "a"}, {"input_ids": [1, 2], "label": 0, "id": "b"}]
    batch = BucketCollator(PADDING, [4])(rows)
    assert (batch["labels"].tolist(), batch["id"]) == ([1, 0], ["a", "b"])


def test_a_decoders_labels_have_buckets_of_their_own():
    batch = BucketCollator(PADDING, [4], label_buckets=[3])([{"input_ids": [1, 2], "labels": [5, 6]}])
    assert (batch["input_ids"].tolist(), batch["labels"].tolist()) == ([[1, 2, 9, 9]], [[5, 6, -100]])


def test_an_unknown_ragged_key_is_refused():
    with pytest.raises(ValueError, match="pad_values"):
        BucketCollator(PADDING, [4])([{"input_ids": [1], "tags": [1]}, {"input_ids": [1, 2], "tags": [1, 2]}])
