"""The memory that the strategies add to a step."""

import resource
from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn

import lightning_hpu

from .harness import Result
from .training import QUIET, on_ranks


class Layers(LightningModule):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(*(nn.Linear(width, width) for _ in range(depth)))

    def training_step(self, batch: Tensor) -> Tensor:
        loss = self.net(batch).square().mean()
        self.log("loss", loss, batch_size=len(batch))
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


class MemoryReadings(Callback):
    def __init__(self) -> None:
        self.card: list[int] = []
        self.host: list[int] = []

    def on_before_optimizer_step(self, *_: Any) -> None:
        self.card.append(torch.hpu.memory_allocated())
        self.host.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


def _memory() -> list[Result]:
    lightning_hpu.emulate(2)

    def train(strategy: str, width: int, steps: int) -> MemoryReadings:
        readings = MemoryReadings()
        options = {"strategy": strategy, "devices": 2, "max_epochs": 1, "callbacks": readings, **QUIET}
        Trainer(accelerator="hpu", **options).fit(Layers(width, 4), iter(torch.ones(steps, 1, width)))
        return readings

    long = train("hpu_fast_ddp", 64, 2000)
    results = [
        Result(f"`hpu_fast_ddp`: {name} memory at step 2,000 over step 100", [used[-1] / used[99]], at_most=1.01)
        for name, used in (("card", long.card), ("host", long.host))
    ]
    weights = 4 * sum(parameter.numel() for parameter in Layers(1024, 4).parameters())
    for strategy, target in (("hpu_fast_ddp", 1.01), ("hpu_ddp", None)):
        before = torch.hpu.memory_allocated()
        held = train(strategy, 1024, 1).card[0] - before - weights  # the optimizer has no state yet
        results.append(Result(f"`{strategy}`: memory for gradients over their size", [held / weights], at_most=target))
    return results


def run(device: str) -> Iterator[Result]:
    if device == "cpu":
        yield from on_ranks(_memory)
