"""What the strategies add to a step: Python on a trivial model, and memory."""

import os
import resource
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest import mock

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import Tensor, nn

import lightning_hpu
from lightning_hpu import FastDDPStrategy, GaudiConfig, HPUFastDDPStrategy, HPUPrecisionPlugin, SingleHPUStrategy

from .harness import Result
from .training import QUIET, on_ranks, step_ratios

_NOT_OURS = ("torch.distributed.all_reduce", "torch.distributed.barrier", "habana_frameworks.torch.core.mark_step")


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


def _stock() -> tuple[Trainer, Layers]:
    return Trainer(accelerator="cpu", devices=1, max_epochs=1, **QUIET), Layers(8, 1)


def _on_cpu(ours: type, stock: type) -> tuple[Trainer, Layers]:
    """Our strategy on CPU tensors, so that the emulator's work is not counted as ours."""
    trainer = Trainer(accelerator="cpu", strategy=stock(), devices=1, max_epochs=1, **QUIET)
    strategy = trainer.strategy
    # The Trainer refuses this pairing, so the strategy changes class afterwards. It takes no card and joins by gloo.
    takes_no_card = {"setup_environment": stock.setup_environment, "_get_process_group_backend": lambda _: "gloo"}
    strategy.__class__ = type("OnCpu", (ours,), takes_no_card)
    vars(strategy).update(gaudi_config=GaudiConfig(), _speed_up=None)
    strategy.precision_plugin = HPUPrecisionPlugin()
    return trainer, Layers(8, 1)


def _python() -> list[Result]:
    os.environ["PT_HPU_LAZY_MODE"] = "1"  # the mode with step boundaries
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # or each side could keep a core of another speed
    lightning_hpu.emulate(1)
    stock_of = {SingleHPUStrategy: SingleDeviceStrategy, HPUFastDDPStrategy: FastDDPStrategy}
    runs = [_stock, *(partial(_on_cpu, *pair) for pair in stock_of.items())]
    with ExitStack() as patches:
        for name in _NOT_OURS:
            patches.enter_context(mock.patch(name, lambda *_, **__: None))
        ratios = step_ratios(runs, torch.ones(500, 4, 8), check=_same_weights, rounds=10, steps_per_turn=10)
    return [
        Result(f"trivial step with the Python of `{ours.strategy_name}`, over a stock one", figures, at_most=1.05)
        for ours, figures in zip(stock_of, ratios, strict=True)
    ]


def _same_weights(first: Layers, second: Layers) -> None:
    torch.testing.assert_close(first.state_dict(), second.state_dict())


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
