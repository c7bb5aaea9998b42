import json
from pathlib import Path

import pytest
import torch
from torchmetrics.text import ROUGEScore
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from lightning_hpu_recipes.t5 import T5DataModule, T5Module
from tests.models import trainer
from tests.recipes import tiny

ROWS = [
    ("Close the file. A closed file cannot be read or written any more.", "Close the file."),
    ("The parser reads the list of arguments, converts each to its type and returns an object.", "Parse arguments."),
    ("Returns true if the queue is empty.", "Return true if the queue is empty, and false otherwise."),
]


@pytest.mark.hpu(lazy=True)
def test_t5_small_gives_the_loss_and_the_rouge_of_transformers():
    name = "google-t5/t5-small"
    Path("a.jsonl").write_text("".join(json.dumps({"text": text, "summary": summary}) + "\n" for text, summary in ROWS))
    data = T5DataModule(validation_file="a.jsonl", batch_size=2)
    (scores,) = trainer().validate(T5Module(name, max_new_tokens=8), data, verbose=False)

    model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    texts, summaries = [f"summarize: {text}" for text, _ in ROWS], [summary for _, summary in ROWS]
    batch = tokenizer(texts, text_target=summaries, padding=True, return_tensors="pt")
    labels = batch.pop("labels")
    with torch.no_grad():
        loss = model(**batch, labels=labels.masked_fill(labels == 0, -100)).loss
    written = tokenizer.batch_decode(model.generate(**batch, max_new_tokens=8), skip_special_tokens=True)
    rouge = ROUGEScore(rouge_keys=("rouge1", "rouge2", "rougeL"))(written, summaries)
    expected = {f"val_{key}": rouge[f"{key}_fmeasure"].item() for key in ("rouge1", "rouge2", "rougeL")}
    assert scores == pytest.approx({"val_loss": loss.item(), **expected}, rel=1e-4)
    assert scores["val_rouge2"] > 0


def test_mixed_lengths_take_at_most_eight_shapes():
    tiny.make_model("t5")
    tiny.make_data("t5", 300)
    loader = tiny.build("t5", tokenizer_name_or_path="tiny")[1].train_dataloader()
    assert 4 <= len({(batch.data["input_ids"].shape, batch.data["labels"].shape) for batch in loader}) <= 8


def test_gradient_checkpointing_recomputes_and_changes_no_weight():
    tiny.make_model("t5")
    tiny.make_data("t5", 8)
    results, calls = [], []
    for checkpointing in (False, True):
        module, data = tiny.build("t5", model={"gradient_checkpointing": checkpointing})
        module.configure_model()
        module.model.encoder.block[0].layer[0].register_forward_pre_hook(lambda *_, on=checkpointing: calls.append(on))
        trainer("cpu").fit(module, data)
        results.append(module.state_dict())
    torch.testing.assert_close(*results)
    assert calls.count(True) == 2 * calls.count(False)
