"""The launches of a whole training step of unmodified models, beside those of plain eager mode."""

import itertools
import multiprocessing
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import lightning_hpu
from lightning_hpu import GaudiConfig, SingleHPUStrategy, emulator

from .harness import Result


class Classifier(LightningModule):
    def training_step(self, batch: list[Tensor]) -> Tensor:
        return F.cross_entropy(self.forward(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-3)

    def make_batch(self) -> list[Tensor]:
        return [torch.randn(4, 1, 8, 8), torch.randint(10, (4,))]


class HandWritten(Classifier):
    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.norm1 = nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4)
        self.conv2, self.norm2 = nn.Conv2d(4, 8, 3, padding=1), nn.BatchNorm2d(8)
        self.hidden, self.head = nn.Linear(32, 16), nn.Linear(16, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = F.max_pool2d(F.relu(self.norm1(self.conv1(x))), 2)
        x = F.max_pool2d(F.relu(self.norm2(self.conv2(x))), 2)
        logits: Tensor = self.head(F.dropout(F.relu(self.hidden(x.flatten(1))), 0.25, self.training))
        return logits


class Stacked(Classifier):
    def __init__(self) -> None:
        super().__init__()
        stages = [
            (nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2))
            for before, after in ((1, 4), (4, 8))
        ]
        self.net = nn.Sequential(*itertools.chain(*stages), nn.Flatten(), nn.Linear(32, 10))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return F.cross_entropy(self.net(batch[0]), batch[1])


class Bert(Classifier):
    """It has bert-base's 12 layers. Their width does not change the count."""

    def __init__(self) -> None:
        from transformers import BertConfig, BertForSequenceClassification

        super().__init__()
        sizes: dict[str, Any] = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 32}
        self.net = BertForSequenceClassification(BertConfig(num_attention_heads=2, **sizes))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        loss: Tensor = self.net(input_ids=batch[0], attention_mask=batch[1], labels=batch[2]).loss
        return loss

    def make_batch(self) -> list[Tensor]:
        mask = torch.arange(8) < torch.tensor([[8], [5], [6], [3]])
        return [torch.randint(1, 50, (4, 8)), mask.long(), torch.randint(2, (4,))]


_MODELS = {
    "BERT of 12 layers": (Bert, 100),
    "hand-written convolutional network": (HandWritten, 40),
    "convolutional `nn.Sequential`": (Stacked, 40),
}
_WAYS: dict[str, tuple[bool, dict[str, Any]]] = {  # whether in lazy mode, and the switches
    "plain eager": (False, {}),
    "`torch_compile`": (False, {"torch_compile": True}),
    "lazy mode with `use_hpu_graphs`": (True, {"use_hpu_graphs": True}),
}


class _Counter(Callback):
    def __init__(self) -> None:
        self.readings: list[int] = []

    def on_train_batch_start(self, *_: Any) -> None:
        self.readings.append(emulator.counts().flushes)


def launches(make: Callable[[], Classifier], precision: Any = "bf16-mixed", **switches: Any) -> int:
    """Count the launches of the fourth step, with clipping and AdamW. The emulator must be running."""
    model, counter = make(), _Counter()
    Trainer(
        strategy=SingleHPUStrategy(gaudi_config=GaudiConfig(**switches)),
        precision=precision,
        gradient_clip_val=1.0,
        callbacks=counter,
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(model, DataLoader([model.make_batch() for _ in range(5)], batch_size=None))  # type: ignore[arg-type]
    return counter.readings[-1] - counter.readings[-2]


def _count_all(is_lazy: bool, switches: dict[str, Any]) -> list[int]:
    os.environ["PT_HPU_LAZY_MODE"] = str(int(is_lazy))
    lightning_hpu.emulate()
    return [launches(make, **switches) for make, _ in _MODELS.values()]


def run(device: str) -> Iterator[Result]:
    if device != "cpu":
        return
    for way, (is_lazy, switches) in _WAYS.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:  # a process has one mode
            counts = pool.submit(_count_all, is_lazy, switches).result()
        for (name, (_, most)), count in zip(_MODELS.items(), counts, strict=True):
            yield Result(f"launches in a step, {name}: {way}", [count], at_most=most if switches else None)
