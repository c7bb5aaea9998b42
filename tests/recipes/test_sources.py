"""Which records a recipe reads, and how it joins and tokenizes them."""

import importlib
import json
import random
import shutil
from pathlib import Path

import datasets
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForMaskedLM, AutoTokenizer

from lightning_hpu_recipes.bert import BertDataModule
from lightning_hpu_recipes.common.data import code, tokens
from lightning_hpu_recipes.common.data.cache import cached_folder
from lightning_hpu_recipes.common.data.records import list_files
from lightning_hpu_recipes.common.errors import RecipeError
from lightning_hpu_recipes.t5 import T5DataModule
from tests.models import trainer
from tests.processes import fork_ranks
from tests.recipes import tiny

ROBERTA = "FacebookAI/roberta-base"


def text_of(data):
    return data.tokenizer.decode([token for row in data.samples("train") for token in row["tokens"]])


def test_a_folder_and_a_pattern_give_the_data_below_them():
    for name in ("a.txt", "README.md", "LICENSE", "sub/b.txt", ".git/c.txt"):
        Path("corpus", name).parent.mkdir(parents=True, exist_ok=True)
        Path("corpus", name).write_text("words")
    assert list_files("corpus") == list_files("corpus/**/*") == [Path("corpus/a.txt"), Path("corpus/sub/b.txt")]
    assert list_files("corpus/README.md") == [Path("corpus/README.md")]


def test_records_keep_their_whitespace_and_stay_apart():
    Path("code.csv").write_text("id,text\n1,  one\n2,two\n3,three\n")
    data = BertDataModule(train_file="code.csv", tokenizer_name_or_path=ROBERTA, hold_out=0, max_samples=2)
    assert text_of(data) == "  one\ntwo"


@pytest.mark.parametrize("name", [ROBERTA, "google-t5/t5-small", "google-bert/bert-base-uncased"])
def test_a_long_text_has_the_same_tokens_in_pieces(name, monkeypatch):
    monkeypatch.setattr(tokens, "_CHARACTERS_AT_ONCE", 80)
    tokenizer, draw = AutoTokenizer.from_pretrained(name), random.Random(0)
    texts = ["".join(draw.choices(["The", " cat", " é", " 12", ".", "  sat", "\n", " on"], k=k)) for k in (3, 200, 300)]
    expected = tokenizer(texts, verbose=False).input_ids
    assert list(tokens.encode(tokenizer, texts)) == expected
    (start,) = tokens.encode(tokenizer, texts[-1:], limit=5)
    assert start[:5] == expected[-1][:5]
    assert len(start) < 80


def test_a_data_sets_splits_go_by_their_names(monkeypatch):
    tiny.make_model("t5")
    splits = {"sft": datasets.Dataset.from_list(tiny.make_data("t5", 5))}
    monkeypatch.setattr(
        datasets, "load_dataset", lambda *given, revision, **_: {("a/b", "c", "d"): splits}[(*given, revision)]
    )
    options = {"dataset_name": "a/b:c@d", "tokenizer_name_or_path": "tiny", "hold_out": 0}
    assert len(T5DataModule(train_split="sft", **options).samples("train")) == 5
    with pytest.raises(RecipeError, match=r"one of \['sft'\]"):
        T5DataModule(train_split="ft", **options).samples("train")


def test_an_edit_to_a_subclass_is_not_served_from_the_cache():
    tiny.make_model("t5")
    tiny.make_data("t5", 2)
    for number in (1, 2):
        scope = {"Base": T5DataModule}
        exec(f"class Own(Base):\n def encode(self, records, *_): return [{{'n': {number}}}]", scope)
        assert scope["Own"](train_file="train.jsonl", tokenizer_name_or_path="tiny", hold_out=0).samples("train")[
            0
        ] == {"n": number}


def test_the_cache_does_not_outlive_a_change_to_the_code_that_filled_it(monkeypatch):
    monkeypatch.syspath_prepend(".")
    Path("own_cleaning.py").write_text("LOWER = True")
    Path("own_data.py").write_text(
        "from lightning_hpu_recipes.t5 import T5DataModule\nfrom own_cleaning import LOWER\n"
        "class Own(T5DataModule): pass"
    )
    own = importlib.import_module("own_data").Own
    before = code.of_subclass(own, T5DataModule)
    Path("own_cleaning.py").write_text("LOWER = False")
    assert code.of_subclass(own, T5DataModule) != before

    shutil.copytree(code._RECIPES, "recipes")
    monkeypatch.setattr(code, "_RECIPES", Path("recipes"))
    monkeypatch.setattr(code, "of_recipes", code.of_recipes.__wrapped__)
    folders = {cached_folder("key", Path.touch)}
    for name in ("llm/chat.py", "llm/packing.py", "bert/blocks.py", "common/data/records.py"):
        Path("recipes", name).write_text("")
        folders.add(cached_folder("key", Path.touch))
    assert len(folders) == 5


def test_columns_that_are_not_read_are_named_once(caplog):
    tiny.make_model("t5")
    rows = [{"id": 1, "text": "w1", "summary": "w2"}, {"text": "w1", "summary": "w2", "title": "w3"}]
    Path("a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for _ in range(2):  # from the cache too
        caplog.clear()
        T5DataModule(train_file="a.jsonl", validation_file="a.jsonl", tokenizer_name_or_path="tiny").setup("fit")
        assert [line for line in caplog.messages if "Not" in line] == ["Not read: the column 'id', the column 'title'."]


def test_deep_nesting_is_refused_with_its_line():
    Path("deep.jsonl").write_text(json.dumps({"text": "a"}) + '\n{"text": ' + "[" * 50_000)
    with pytest.raises(RecipeError, match=r"deep\.jsonl: line 2 is nested more than 100"):
        BertDataModule(train_file="deep.jsonl", tokenizer_name_or_path=ROBERTA).samples("train")


@pytest.mark.hpu
@pytest.mark.parametrize("kind", ["distilbert", "modernbert", "electra"])
def test_any_masked_language_model_has_the_loss_of_transformers(kind):
    tiny.make_model("bert")
    tiny.make_data("bert", 4)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.5}
    config = AutoConfig.for_model(kind, vocab_size=45, pad_token_id=0, local_attention=4, **sizes)
    (model := AutoModelForMaskedLM.from_config(config).eval()).save_pretrained("tiny")
    module, data = tiny.build("bert", validation_file="train.jsonl")
    (scores,) = trainer().validate(module, data, verbose=False)
    (batch,) = (batch.data for batch in data.val_dataloader())
    labels = torch.full_like(batch["input_ids"], -100).scatter(1, batch["masked_positions"], batch["labels"])
    expected = model(batch["input_ids"], attention_mask=batch["attention_mask"].long(), labels=labels).loss
    assert scores["val_loss"] == pytest.approx(expected.item(), rel=1e-4)


def test_zero_3_keeps_a_head_that_differs_from_the_embedding():
    tiny.make_model("t5")
    tiny.make_data("t5", 4)
    weights = load_file("tiny/model.safetensors")
    head = {"lm_head.weight": torch.randn_like(weights["shared.weight"])}
    save_file(weights | head, "tiny/model.safetensors", {"format": "pt"})

    def loss(accelerator, **options):
        module, data = tiny.build("t5", model={"rouge": False}, validation_file="train.jsonl")
        return trainer(accelerator, **options).validate(module, data, verbose=False)[0]["val_loss"]

    sharded = fork_ranks(lambda: loss("hpu", strategy="hpu_deepspeed_stage_3"), ranks=2)
    assert sharded == pytest.approx([loss("cpu")] * 2, rel=1e-5)
