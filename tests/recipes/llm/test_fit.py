import json
import random
from collections import Counter
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from peft import PeftModel
from torch.nn import functional as F
from transformers import AutoModelForCausalLM

from lightning_hpu import GaudiConfig, SingleHPUStrategy, emulator
from lightning_hpu._core import config, stalls
from lightning_hpu_recipes.llm import LLMDataModule, LLMModule
from lightning_hpu_recipes.llm.packing import pack
from tests.models import trainer
from tests.processes import fork_ranks
from tests.recipes.llm import tiny
from tests.recipes.tiny import metrics, predictions, weights

DATA = "--data.train_file=train.jsonl", "--data.validation_file=train.jsonl", "--data.max_length=32"
FIT = *DATA, "--model.learning_rate=1e-2", "--trainer.max_steps=3", "--trainer.num_sanity_val_steps=0"


@pytest.fixture
def saved():
    tiny.write_texts("train.jsonl", "text", 30)
    return tiny.save()[0]


def documents(tokenizer, texts):
    return [torch.tensor([*tokenizer.encode(text), tiny.END]) for text in texts]


def loss_of_each_alone(model, documents):
    total = sum(F.cross_entropy(model(one[None]).logits[0, :-1], one[1:], reduction="sum") for one in documents)
    return total / sum(len(one) - 1 for one in documents)


@pytest.mark.parametrize("seed", range(10))
def test_packing_keeps_each_target_once_and_wastes_little(seed):
    draw, length = random.Random(seed), 32
    sizes = [draw.choice([2, 32, 33, 34, 70, *range(1, 20)]) for _ in range(300)]
    texts = [range(1000 * index + 1, 1000 * index + 1 + size) for index, size in enumerate(sizes)]
    rows = list(pack(texts, length))
    pairs = [(a, b) for row in rows for a, b in zip(row["input_ids"], row["labels"], strict=True) if b >= 0]
    assert Counter(pairs) == Counter((token, token + 1) for text in texts for token in text[:-1])
    assert sum(row["tokens"] for row in rows) == len(pairs) > 0.9 * length * len(rows)
    assert all(
        (row["position_ids"] == (row["input_ids"] % 1000 - 1) % length)[row["labels"] >= 0].all() for row in rows
    )


@pytest.mark.parametrize("kind", ["llama", "gpt2", "bloom"])
def test_packed_documents_have_the_loss_that_they_have_alone(kind):
    model, tokenizer = tiny.save(kind)
    expected = loss_of_each_alone(model, documents(tokenizer, tiny.write_texts("train.jsonl", "text", 11)))
    tiny.run("validate", *DATA, "--data.batch_size=4")
    assert metrics("out")["val_loss"] == pytest.approx(expected.item(), rel=1e-5)
    assert metrics("out")["val_perplexity"] == pytest.approx(expected.exp().item(), rel=1e-4)


@pytest.mark.parametrize("ranks", [1, 2])
def test_test_writes_the_loss_of_each_document(ranks):
    model, tokenizer = tiny.save()
    texts = tiny.write_texts("test.jsonl", "text", 11, longest=40)
    rows = [{"id": 10 * at, "text": text} for at, text in enumerate(texts)]
    Path("test.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    words = "--data.test_file=test.jsonl", "--data.max_length=48", "--data.batch_size=3", "--data.keep_columns=[id]"
    fork_ranks(lambda: tiny.run("test", *words, accelerator="hpu") and None, ranks=ranks)
    written = [json.loads(line) for line in Path("out/losses.jsonl").read_text().splitlines()]
    for at, (row, tokens) in enumerate(zip(written, documents(tokenizer, texts), strict=True)):
        loss, count = model(tokens[None], labels=tokens[None]).loss.item(), len(tokens) - 1
        expected = {"id": 10 * at, "row": at + 1, "loss": loss, "log_probability": -loss * count, "tokens": count}
        assert row == pytest.approx(expected, rel=1e-4)


def test_a_step_is_that_of_plain_pytorch_on_the_unpacked_documents():
    model, tokenizer = tiny.save()
    texts = documents(tokenizer, tiny.write_texts("train.jsonl", "text", 11))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, weight_decay=0)
    for _ in range(3):
        optimizer.zero_grad()
        loss_of_each_alone(model, texts).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    tiny.run("fit", *FIT, "--data.batch_size=3", "--trainer.accumulate_grad_batches=3")
    torch.testing.assert_close(weights("out"), model.state_dict(), atol=2e-4, rtol=0)


@pytest.mark.parametrize("strategy", ["deepspeed_stage_3", "fsdp"])
@pytest.mark.parametrize("lora_rank", [0, 2])
def test_two_sharded_cards_train_as_one_process_does(strategy, lora_rank):
    tiny.save(tie_word_embeddings=True)
    tiny.write_texts("train.jsonl", "text", 30)
    options = *FIT, f"--model.lora_rank={lora_rank}", "--model.gradient_checkpointing=true"
    tiny.run("fit", *options, "--data.batch_size=4", folder="one")
    options += "--data.batch_size=2", f"--trainer.strategy={strategy}"

    def fuses_rms_norm():
        names = set()
        with stalls.OperatorWatcher(lambda operator, *_: names.add(operator.name())):
            tiny.run("fit", *options, accelerator="hpu", folder="two")
        return "hpu::rms_norm" in names

    assert all(fork_ranks(fuses_rms_norm, ranks=2, env={config.VARIABLE: '{"use_fused_rms_norm": true}'}))
    assert metrics("two")["val_loss"] == pytest.approx(metrics("one")["val_loss"], rel=1e-4)
    torch.testing.assert_close(weights("two"), weights("one"), atol=2e-4, rtol=0)


def test_lora_trains_under_zero_3_in_mixed_precision(saved):
    options = *FIT, "--model.lora_rank=2", "--trainer.precision=bf16-mixed"
    tiny.run("fit", *options, "--data.batch_size=4", folder="one")
    options += "--data.batch_size=2", "--trainer.strategy=deepspeed_stage_3"
    fork_ranks(lambda: tiny.run("fit", *options, accelerator="hpu", folder="two") and None, ranks=2)
    assert metrics("two")["val_loss"] == pytest.approx(metrics("one")["val_loss"], rel=0.02)


@pytest.mark.parametrize("kind", ["llama", "bloom", "gpt2"])
def test_lora_exports_a_merged_model_and_its_adapter(kind):
    base, tokenizer = tiny.save(kind)
    tiny.write_texts("train.jsonl", "text", 30)
    trained = tiny.run("fit", *FIT, "--model.lora_rank=2").model.model.eval()
    merged, tokens = AutoModelForCausalLM.from_pretrained("out/model"), torch.tensor(tiny.prompts([9]))
    assert not torch.allclose(base(tokens).logits, trained(tokens).logits, atol=1e-2)
    for model in (merged, PeftModel.from_pretrained(base, "out/model/adapter")):
        torch.testing.assert_close(model(tokens).logits, trained(tokens).logits, atol=1e-4, rtol=0)

    assert all("lora" in name for name in torch.load("out/checkpoints/last.ckpt")["state_dict"])
    ckpt = "--ckpt_path=out/checkpoints/last.ckpt"
    tiny.run("predict", ckpt, "--data.prompt=w1 w2", "--model.max_new_tokens=6")
    assert predictions("out") == tiny.records(merged, tokenizer, ["w1 w2"], 6)


def test_tokens_per_second_counts_real_tokens_only(monkeypatch):
    tiny.save()
    tiny.write_texts("train.jsonl", "text", 60)
    clock = [0.0]
    monkeypatch.setattr("lightning_hpu.pytorch.callbacks.throughput.perf_counter", lambda: clock[0])
    losses, counted = LLMModule.losses, []

    def one_second_each(module, batch):
        result = losses(module, batch)
        if module.training:
            clock[0] += 1
            counted.append(batch.sum(result[1]).item())
        return result

    monkeypatch.setattr(LLMModule, "losses", one_second_each)
    tiny.run("fit", *FIT, "--trainer.max_steps=12", "--data.batch_size=4")
    assert metrics("out")["tokens_per_second"] == pytest.approx(sum(counted[5:]) / 7)


@pytest.mark.hpu
@pytest.mark.parametrize("kind", ["llama", "bloom"])
def test_warm_training_steps_neither_compile_nor_wait(kind, lazy):
    tiny.save(kind)
    tiny.write_texts("train.jsonl", "text", 60)
    readings = []

    class Read(Callback):
        def on_train_batch_start(self, *_):
            readings.append(emulator.counts())

    data = LLMDataModule(train_file="train.jsonl", max_length=32, batch_size=2, hold_out=0)
    strategy = SingleHPUStrategy(gaudi_config=GaudiConfig(use_fused_adam=True))
    trainer(max_steps=8, callbacks=Read(), strategy=strategy).fit(LLMModule("tiny"), data)
    used = readings[-1] - readings[3]
    assert (used.compilations, used.host_syncs) == (0, 0)


@pytest.mark.hpu(ranks=2)
@pytest.mark.parametrize(("strategy", "precision"), [("deepspeed_stage_3", "16-mixed"), ("fsdp", "bf16-true")])
def test_16_bits_leave_rotary_frequencies_whole(strategy, precision, saved):
    module, data = LLMModule("tiny"), LLMDataModule(train_file="train.jsonl", max_length=32, batch_size=2)
    (run := trainer(max_steps=2, strategy=strategy, precision=precision)).fit(module, data)
    assert run.validate(module, data, verbose=False)[0]["val_loss"] < 10
    assert torch.equal(module.model.model.rotary_emb.inv_freq.cpu(), saved.model.rotary_emb.inv_freq)
