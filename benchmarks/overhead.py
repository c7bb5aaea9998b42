"""What the strategies add to a step: Python on a trivial model, and memory."""

import os
import resource
from collections.abc import Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import Tensor, nn

import lightning_hpu
from lightning_hpu import FastDDPStrategy
from lightning_hpu.strategies.base import HPUStrategy

from .harness import Result, Timed, compare
from .training import QUIET, StepTimes, on_ranks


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


def _step(stock: type, with_hooks: bool) -> Timed:
    """On CPU tensors and with no collective, so that neither the emulator's work nor gloo's is counted as ours."""
    module, times = Layers(8, 1), StepTimes()
    trainer = Trainer(accelerator="cpu", strategy=stock(), devices=1, max_epochs=1, callbacks=times, **QUIET)
    if with_hooks:
        strategy = trainer.strategy
        strategy.__class__ = type("OnCpu", (HPUStrategy, stock), {"setup_environment": stock.setup_environment})
        vars(strategy).update(gaudi_config=lightning_hpu.GaudiConfig(), _speed_up=None)
    with mock.patch("torch.distributed.all_reduce", lambda *_, **__: None):
        trainer.fit(module, iter(torch.ones(200, 4, 8)))
    return Timed(module.net[0].weight, times.median(warmup=20))


def _python() -> list[Result]:
    os.environ["PT_HPU_LAZY_MODE"] = "1"  # the mode with step boundaries
    lightning_hpu.emulate(1)
    results = []
    for name, stock in (("hpu_single", SingleDeviceStrategy), ("hpu_fast_ddp", FastDDPStrategy)):
        ratios = compare(partial(_step, SingleDeviceStrategy, False), partial(_step, stock, True), rounds=15)
        results.append(Result(f"trivial step with the Python of `{name}`, over a stock one", ratios, at_most=1.05))
    return results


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
        yield from on_ranks(_python, ranks=1)
        yield from on_ranks(_memory)
