"""The BERT recipe against `transformers.Trainer`, with bert-base on the same batches."""

import copy
import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from transformers import BertConfig, BertForMaskedLM, Trainer, TrainingArguments

from lightning_hpu_recipes.bert import BertDataModule, BertModule

from .harness import Result, Timed, compare
from .text_training import recipe_seconds, transformers_seconds

NAME = "google-bert/bert-base-uncased"


class _Batches(BertDataModule):
    def __init__(self, steps: int, **kwargs: Any) -> None:
        super().__init__(tokenizer_name_or_path=NAME, **kwargs)
        self.batches = list(itertools.islice(super().train_dataloader(), steps))

    def train_dataloader(self) -> Any:
        return iter(self.batches)


def run(device: str) -> Iterator[Result]:
    is_cpu = device == "cpu"
    batch_size, length, steps = (2, 256, 3) if is_cpu else (32, 512, 12)
    data = _Batches(steps, batch_size=batch_size, max_length=length, hold_out=0)
    torch.manual_seed(0)
    # Without dropout, so that both sides must arrive at the same model.
    start = BertForMaskedLM(BertConfig(hidden_dropout_prob=0, attention_probs_dropout_prob=0))
    rows = [_with_labels(batch.data) for batch in data.batches]

    def loss(model: Any) -> torch.Tensor:
        with torch.no_grad():
            return model.cpu()(**{name: value[:1] for name, value in rows[0].items()}).loss

    def ours() -> Timed:
        module = BertModule(NAME)
        module.model = copy.deepcopy(start)
        seconds = recipe_seconds(module, data, device, bf16=not is_cpu)
        return Timed(module.model, seconds)

    def theirs() -> Timed:
        model = copy.deepcopy(start)
        options = {"per_device_train_batch_size": 1, "train_sampling_strategy": "sequential", "bf16": not is_cpu}
        return Timed(
            model, transformers_seconds(Trainer, TrainingArguments, model, rows, lambda one: one[0], device, **options)
        )

    close = partial(torch.testing.assert_close, rtol=1e-4 if is_cpu else 1e-2, atol=0)
    ratios = compare(ours, theirs, check=lambda a, b: close(loss(a), loss(b)), device=device, rounds=3)
    yield Result(f"BERT over `transformers.Trainer`, batch {batch_size} x {length}", ratios, at_least=1.15)


def _with_labels(batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    labels = torch.full_like(batch["input_ids"], -100).scatter(1, batch["masked_positions"], batch["labels"])
    return {"input_ids": batch["input_ids"], "attention_mask": batch["attention_mask"].long(), "labels": labels}
