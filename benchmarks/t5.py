"""The T5 recipe on text of mixed lengths, against `Seq2SeqTrainer` with full padding, and grouped by length."""

import copy
import itertools
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from transformers import (
    DataCollatorForSeq2Seq,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    T5Config,
    T5ForConditionalGeneration,
)

from lightning_hpu_recipes.t5 import T5DataModule, T5Module

from .harness import Result, Timed, compare
from .text_training import recipe_seconds, transformers_seconds

NAME = "google-t5/t5-small"
T5_3B = {"d_model": 1024, "d_kv": 128, "d_ff": 16384, "num_layers": 24, "num_heads": 32}
# The default, which suits a card; and every multiple of 8, for a device that never compiles.
_BUCKETS = ((4, 2), (64, 16))


class _Docstrings(T5DataModule):
    def __init__(self, count: int, **kwargs: Any) -> None:
        super().__init__(tokenizer_name_or_path=NAME, hold_out=0, **kwargs)
        self.count = count

    def example(self, split: Any) -> Iterable[Any]:
        return itertools.islice(super().example(split), 0, 10 * self.count, 10)


def run(device: str) -> Iterator[Result]:
    torch.manual_seed(0)
    kind, is_cpu = T5ForConditionalGeneration, device == "cpu"
    model = kind.from_pretrained(NAME) if is_cpu else kind(T5Config(decoder_start_token_id=0, **T5_3B))
    docstrings = partial(_Docstrings, max_source_length=512 if is_cpu else 1024, max_target_length=128, batch_size=4)
    yield _compare(model, docstrings(24 if is_cpu else 96), device, is_grouped=False)
    for sources, targets in _BUCKETS:  # with fewer texts, Transformers would hardly group them
        yield _compare(model, docstrings(96, source_buckets=sources, target_buckets=targets), device, is_grouped=True)


def _compare(model: Any, data: T5DataModule, device: str, *, is_grouped: bool) -> Result:
    rows = [{"input_ids": row["source"], "labels": row["target"]} for row in data.samples("train")]
    is_checkpointed = device != "cpu"

    def collate(some: list[Any]) -> Any:
        if is_grouped:
            return DataCollatorForSeq2Seq(data.tokenizer)(some)
        batch = DataCollatorForSeq2Seq(data.tokenizer, padding="max_length", max_length=data.max_source_length)(some)
        return {**batch, "labels": batch["labels"][:, : data.max_target_length].contiguous()}

    # Grouping by length changes which texts share a step. So the rate is 0, and the sides must agree on the loss.
    def ours() -> Timed:
        module = T5Module(NAME, learning_rate=0.0)
        module.model = copy.deepcopy(model).train()
        if is_checkpointed:
            module.model.gradient_checkpointing_enable({"use_reentrant": False})
        return Timed(None, recipe_seconds(module, data, device, bf16=False))

    def theirs() -> Timed:
        options = {
            "per_device_train_batch_size": data.batch_size,
            "learning_rate": 0.0,
            "train_sampling_strategy": "group_by_length" if is_grouped else "random",
            "gradient_checkpointing": is_checkpointed,
        }
        kinds = Seq2SeqTrainer, Seq2SeqTrainingArguments
        return Timed(None, transformers_seconds(*kinds, copy.deepcopy(model), rows, collate, device, **options))

    @torch.no_grad()
    def check(*_: None) -> None:
        module, batch = T5Module(NAME), next(iter(data.train_dataloader()))
        module.model = model.eval()
        losses, counts = module.losses(batch)
        expected = model(**collate([rows[position] for position in batch.positions])).loss
        torch.testing.assert_close(losses.sum() / counts.sum(), expected, rtol=1e-4, atol=0)

    shapes = len({(batch.data["input_ids"].shape, batch.data["labels"].shape) for batch in data.train_dataloader()})
    baseline = "batches grouped by length" if is_grouped else "padding to full length"
    ratios = compare(ours, theirs, check=check, device=device, rounds=3)
    return Result(
        f"T5 in {shapes} shapes over `Seq2SeqTrainer` with {baseline}", ratios, at_least=1 if is_grouped else 1.5
    )
