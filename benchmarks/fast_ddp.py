"""Fast DDP against Lightning's DDP, and against packing, reducing and unpacking, on two CPU ranks."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor
from transformers import BertConfig, BertForMaskedLM

from lightning_hpu import FastDDPStrategy

from .harness import Result
from .training import QUIET, on_ranks, step_ratios

Shape = tuple[int, int, int, int]  # layers, width, vocabulary, and tokens in each of two rows
BOUND_BY_PYTHON, BOUND_BY_TRANSFER = (24, 64, 1000, 16), (4, 256, 30522, 64)
_STEPS, _ROUNDS = 32, 6


class MaskedLM(LightningModule):
    def __init__(self, layers: int, width: int, vocabulary: int) -> None:
        super().__init__()
        torch.manual_seed(0)
        sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": 4}
        self.model = BertForMaskedLM(BertConfig(vocab_size=vocabulary, num_hidden_layers=layers, **sizes))

    def training_step(self, tokens: Tensor, batch_idx: int) -> Tensor:
        torch.default_generator.manual_seed(batch_idx)  # the same dropout on every side
        loss = self.model(tokens, labels=tokens).loss
        self.last_loss = loss.detach()
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-4, fused=True)


class PackReduceUnpack(DDPStrategy):
    """The method of optimum-habana's `fast_ddp`: after backward, copy into one buffer, reduce it, and copy back."""

    def configure_ddp(self) -> None:
        self._parameters = list(self.model.parameters())
        self._buffer = torch.empty(sum(parameter.numel() for parameter in self._parameters))
        pieces = self._buffer.split([parameter.numel() for parameter in self._parameters])
        self._views = [piece.view_as(parameter) for piece, parameter in zip(pieces, self._parameters, strict=True)]

    def post_backward(self, closure_loss: Tensor) -> None:
        for view, parameter in zip(self._views, self._parameters, strict=True):
            view.copy_(parameter.grad)
        dist.all_reduce(self._buffer.div_(self.world_size))
        for view, parameter in zip(self._views, self._parameters, strict=True):
            parameter.grad.copy_(view)


def _make(strategy: Callable[[], Any], shape: Shape) -> tuple[Trainer, MaskedLM]:
    return Trainer(accelerator="cpu", strategy=strategy(), devices=2, max_epochs=1, **QUIET), MaskedLM(*shape[:3])


def _batches(shape: Shape, steps: int) -> Tensor:
    generator = torch.Generator().manual_seed(int(os.environ["RANK"]))
    return torch.randint(shape[2], (steps, 2, shape[3]), generator=generator)


def _same_loss(first: MaskedLM, second: MaskedLM) -> None:
    torch.testing.assert_close(first.last_loss, second.last_loss)


def _comparisons() -> list[Result]:
    results = []
    for bound, shape, must in (("Python", BOUND_BY_PYTHON, 1.05), ("transfer", BOUND_BY_TRANSFER, 1.0)):
        runs = [partial(_make, strategy, shape) for strategy in (FastDDPStrategy, DDPStrategy, PackReduceUnpack)]
        over_ddp, over_packing = step_ratios(runs, _batches(shape, _STEPS), check=_same_loss, rounds=_ROUNDS)
        results.append(Result(f"`fast_ddp` over `ddp`, bound by {bound}", over_ddp, at_least=must))
        results.append(Result(f"`fast_ddp` over pack, reduce, unpack, bound by {bound}", over_packing, at_least=1.03))

    small, large = (12, *BOUND_BY_PYTHON[1:]), (139, *BOUND_BY_PYTHON[1:])
    growth = MaskedLM(*large[:3]).model.num_parameters() / MaskedLM(*small[:3]).model.num_parameters()
    runs = [partial(_make, FastDDPStrategy, shape) for shape in (small, large)]
    (ratios,) = step_ratios(runs, _batches(small, 16), check=lambda *_: None, rounds=4)
    name = f"`fast_ddp` step time per parameter, at {growth:.1f} times the size"
    return [*results, Result(name, [ratio / growth for ratio in ratios], at_most=1.0)]


def run(device: str) -> Iterator[Result]:
    if device == "cpu":
        yield from on_ranks(_comparisons)
