"""Fast DDP against Lightning's DDP, and against packing, reducing and unpacking, on two CPU ranks."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor
from transformers import BertConfig, BertForMaskedLM

from lightning_hpu import FastDDPStrategy

from .harness import Result, Timed, compare
from .training import on_ranks, step_seconds

# Layers, width, vocabulary, and tokens in each of two rows.
BOUND_BY_PYTHON, BOUND_BY_TRANSFER = (24, 64, 1000, 16), (4, 256, 30522, 64)
_STEPS, _ROUNDS = 14, 9


class MaskedLM(LightningModule):
    def __init__(self, layers: int, width: int, vocabulary: int) -> None:
        super().__init__()
        torch.manual_seed(0)
        sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": 4}
        self.model = BertForMaskedLM(BertConfig(vocab_size=vocabulary, num_hidden_layers=layers, **sizes))

    def training_step(self, tokens: Tensor) -> Tensor:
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


def _train(strategy: Callable[[], Any], shape: tuple[int, int, int, int], steps: int = _STEPS) -> Timed:
    *sizes, tokens = shape
    module = MaskedLM(*sizes)
    data = torch.randint(shape[2], (steps, 2, tokens), generator=torch.Generator().manual_seed(int(os.environ["RANK"])))
    seconds = step_seconds(module, iter(data), strategy=strategy(), devices=2)
    return Timed(module.last_loss, seconds)


def _comparisons() -> list[Result]:
    results = []
    for bound, shape, over_ddp in (("Python", BOUND_BY_PYTHON, 1.05), ("transfer", BOUND_BY_TRANSFER, 1.0)):
        for name, peer, target in (("`ddp`", DDPStrategy, over_ddp), ("pack, reduce, unpack", PackReduceUnpack, 1.03)):
            ratios = compare(partial(_train, FastDDPStrategy, shape), partial(_train, peer, shape), rounds=_ROUNDS)
            results.append(Result(f"`fast_ddp` over {name}, bound by {bound}", ratios, at_least=target))

    small, large = (12, *BOUND_BY_PYTHON[1:]), (139, *BOUND_BY_PYTHON[1:])
    growth = MaskedLM(*large[:3]).model.num_parameters() / MaskedLM(*small[:3]).model.num_parameters()
    sides = (partial(_train, FastDDPStrategy, shape, 8) for shape in (small, large))
    ratios = compare(*sides, check=lambda *_: None, rounds=3)
    name = f"`fast_ddp` step time per parameter, at {growth:.1f} times the size"
    return [*results, Result(name, [ratio / growth for ratio in ratios])]


def run(device: str) -> Iterator[Result]:
    if device == "cpu":
        yield from on_ranks(_comparisons)
