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


class _Docstrings(T5DataModule):
    def __init__(self, count: int, **kwargs: Any) -> None:
        super().__init__(tokenizer_name_or_path=NAME, hold_out=0, **kwargs)
        self.count = count

    def example(self, split: Any) -> Iterable[Any]:
        return itertools.islice(super().example(split), 0, 10 * self.count, 10)


def run(device: str) -> Iterator[Result]:
    is_cpu = device == "cpu"
    source, target, count, batch_size = (512, 128, 24, 4) if is_cpu else (1024, 128, 96, 4)
    data = _Docstrings(count, max_source_length=source, max_target_length=target, batch_size=batch_size)
    rows = [{"input_ids": row["source"], "labels": row["target"]} for row in data.samples("train")]
    torch.manual_seed(0)
    kind = T5ForConditionalGeneration
    start = kind.from_pretrained(NAME) if is_cpu else kind(T5Config(decoder_start_token_id=0, **T5_3B))
    dynamic = DataCollatorForSeq2Seq(data.tokenizer)

    def full(some: list[Any]) -> dict[str, Any]:
        batch = DataCollatorForSeq2Seq(data.tokenizer, padding="max_length", max_length=source)(some)
        return {**batch, "labels": batch["labels"][:, :target].contiguous()}

    # Grouping by length changes which texts share a step. So the rate is 0, and the sides must agree on the loss.
    def ours() -> Timed:
        module = T5Module(NAME, learning_rate=0.0)
        module.model = copy.deepcopy(start).train()
        if not is_cpu:
            module.model.gradient_checkpointing_enable({"use_reentrant": False})
        return Timed(None, recipe_seconds(module, data, device, bf16=False))

    def theirs(collate: Any, sampling: str) -> Timed:
        options = {
            "per_device_train_batch_size": batch_size,
            "learning_rate": 0.0,
            "train_sampling_strategy": sampling,
            "gradient_checkpointing": not is_cpu,
        }
        kinds = Seq2SeqTrainer, Seq2SeqTrainingArguments
        return Timed(collate, transformers_seconds(*kinds, copy.deepcopy(start), rows, collate, device, **options))

    @torch.no_grad()
    def check(_: None, collate: Any) -> None:
        module, batch = T5Module(NAME), next(iter(data.train_dataloader()))
        module.model = start.eval()
        losses, counts = module.losses(batch)
        expected = start(**collate([rows[position] for position in batch.positions])).loss
        torch.testing.assert_close(losses.sum() / counts.sum(), expected, rtol=1e-4, atol=0)

    shapes = len({(batch.data["input_ids"].shape, batch.data["labels"].shape) for batch in data.train_dataloader()})
    sides = (
        ("padding to full length", full, "random", 1.5),
        ("batches grouped by length", dynamic, "group_by_length", 1),
    )
    for name, collate, sampling, target_ratio in sides:
        ratios = compare(ours, partial(theirs, collate, sampling), check=check, device=device, rounds=3)
        yield Result(f"T5 in {shapes} shapes over `Seq2SeqTrainer` with {name}", ratios, at_least=target_ratio)
