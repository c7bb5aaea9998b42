import math
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForMaskedLM, RobertaConfig, RobertaForMaskedLM

from lightning_hpu_recipes.bert import BertDataModule, BertModule
from lightning_hpu_recipes.bert.blocks import Masker, cut_blocks
from lightning_hpu_recipes.bert.tokenizer import from_vocabulary, train_vocabulary
from lightning_hpu_recipes.common.errors import RecipeError
from tests.models import trainer
from tests.recipes import tiny

TOKENIZER = from_vocabulary(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *tiny.WORDS])
PROSE = "The cat sat on the mat, and the dog slept by the door. Paris is the capital of France. "


def in_transformers(model, data):
    """The loss and the accuracy that the model's own `forward` gives on the same masks."""
    samples = data.val_dataloader().dataset
    batch = torch.utils.data.default_collate([samples[index] for index in range(len(samples))])
    labels = torch.full_like(batch["input_ids"], -100).scatter(1, batch["masked_positions"], batch["labels"])
    with torch.no_grad():
        output = model.eval()(batch["input_ids"], attention_mask=batch["attention_mask"].long(), labels=labels)
    return output.loss.item(), (output.logits.argmax(-1) == labels)[labels != -100].float().mean().item()


@pytest.mark.hpu()
def test_bert_base_gives_the_loss_and_the_words_of_transformers():
    name = "google-bert/bert-base-uncased"
    Path("a.txt").write_text(PROSE * 3)
    Path("ask.txt").write_text("The capital of France is [MASK].\n")
    module = BertModule(name)
    data = BertDataModule(validation_file="a.txt", predict_file="ask.txt", max_length=32, batch_size=2)
    (scores,) = trainer().validate(module, data, verbose=False)
    loss, accuracy = in_transformers(AutoModelForMaskedLM.from_pretrained(name), data)
    expected = {"val_loss": loss, "val_accuracy": accuracy, "val_perplexity": math.exp(loss)}
    assert scores == pytest.approx(expected, rel=1e-4)
    assert accuracy > 0
    assert trainer().predict(module, data)[0][0]["prediction"] == "paris"


def test_roberta_gives_the_loss_of_transformers():
    tiny.make_model("bert")
    tiny.make_data("bert", 5)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.5}
    model = RobertaForMaskedLM(RobertaConfig(vocab_size=45, pad_token_id=0, **sizes))
    model.save_pretrained("tiny")
    module, data = tiny.build("bert", validation_file="train.jsonl")
    (scores,) = trainer("cpu").validate(module, data, verbose=False)
    assert scores["val_loss"] == pytest.approx(in_transformers(model, data)[0], rel=1e-5)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.sampled_from(tiny.WORDS), max_size=30), max_size=6), st.integers(1, 20))
def test_blocks_hold_every_token_once_and_masks_hide_their_share(texts, size):
    blocks = [block["tokens"].tolist() for block in cut_blocks(map(" ".join, texts), TOKENIZER, size)]
    assert [token for block in blocks for token in block] == [5 + int(word[1:]) for text in texts for word in text]
    assert all(len(block) == size for block in blocks[:-1])
    for block in blocks:
        sample = Masker(TOKENIZER, size + 2, 0.15)(block, [0])
        used = sample["labels"] != -100
        assert len(set(sample["masked_positions"][used].tolist())) == max(1, round(0.15 * len(block)))
        restored = sample["input_ids"].scatter(0, sample["masked_positions"][used], sample["labels"][used])
        assert restored[sample["attention_mask"]].tolist() == [2, *block, 3]


def test_masked_tokens_split_80_10_10():
    sample = Masker(TOKENIZER, 40_002, 0.15)([7] * 40_000, [0])
    seen = sample["input_ids"][sample["masked_positions"]]
    assert [(seen == token).float().mean() for token in (4, 7)] == pytest.approx([0.8, 0.1], abs=0.02)


def test_a_new_tokenizer_is_the_same_every_time_and_knows_the_text():
    texts = [PROSE, "Crème brûlée; 東京 and naïve zebras quiz 007."]
    vocabularies = [train_vocabulary(lambda: texts, 90) for _ in range(4)]
    assert vocabularies == vocabularies[:1] * 4
    tokenizer = from_vocabulary(vocabularies[0])
    assert len(tokenizer) == 90
    assert tokenizer.unk_token_id not in tokenizer(" ".join(texts)).input_ids
    assert tokenizer.decode(tokenizer("The cat").input_ids) == "[CLS] the cat [SEP]"


def test_a_stream_gives_the_cached_blocks_and_leaves_nothing_on_disk():
    tiny.make_model("bert")
    tiny.make_data("bert", 45)

    def blocks(**options):
        data = tiny.build("bert", tokenizer_name_or_path="tiny", **options)[1]
        data.setup("fit")
        batches = [batch for loader in (data.train_dataloader(), data.val_dataloader()) for batch in loader]
        rows = [row for batch in batches for row in zip(*batch.without_filler(batch.data).values(), strict=True)]
        return sorted(ids.scatter(0, at[labels > 0], labels[labels > 0]).tolist() for ids, _, at, labels in rows)

    streamed = blocks(streaming=True, hold_out=0.1)
    assert not Path("cache").exists()
    assert len(streamed) == 45
    assert streamed == blocks(hold_out=0.1)


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        ({}, {"vocab_size": 60}, "from_scratch"),
        ({}, {"max_length": 33}, "32 tokens at most"),
        ({"config": {"layers": 2}}, {}, "does not have"),
    ],
)
def test_settings_that_do_not_fit_the_model_are_refused(model, data, message):
    tiny.make_model("bert")
    tiny.make_data("bert", 3)
    with pytest.raises(RecipeError, match=message):
        trainer("cpu").fit(*tiny.build("bert", model=model, **data))
