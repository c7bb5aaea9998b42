"""Fast DDP with its defaults against DDP as an expert sets it up, on CPU ranks: bound by the host, and by the link."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import BertConfig, BertForMaskedLM

from lightning_hpu import FastDDPStrategy

from .harness import Result
from .training import QUIET, on_ranks, step_ratios


class Case(NamedTuple):
    name: str
    layers: int
    width: int
    vocabulary: int
    batch: tuple[int, int]
    bucket_mb: int  # for DDP
    steps: int


HOST = Case("bound by the host", 20, 48, 1000, (2, 16), 25, 32)
LINK = Case("bound by the link", 6, 256, 4000, (4, 96), 3, 12)
_ROUNDS = 3
_OWN_NETWORK = ["unshare", "--map-root-user", "--net", "sh", "-c"]
_SLOW_LINK = "ip link set lo up && tc qdisc add dev lo root tbf rate 1500mbit burst 256k latency 200ms"


class MaskedLM(LightningModule):
    def __init__(self, layers: int, width: int, vocabulary: int, *, is_fused: bool = True) -> None:
        super().__init__()
        self.is_fused = is_fused
        torch.manual_seed(0)
        sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": 4}
        self.model = BertForMaskedLM(BertConfig(vocab_size=vocabulary, num_hidden_layers=layers, **sizes))

    def training_step(self, tokens: Tensor, batch_idx: int) -> Tensor:
        torch.default_generator.manual_seed(batch_idx)  # the same dropout on every side
        loss = self.model(tokens, labels=tokens).loss
        self.last_loss = loss.detach()
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-4, fused=self.is_fused or None)


class NoCommunication(DDPStrategy):
    """Each rank trains alone. This gives wrong weights, and shows what averaging costs."""

    def configure_ddp(self) -> None:
        pass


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


def _make(strategy: Callable[[], Any], case: Case, ranks: int) -> tuple[Trainer, MaskedLM]:
    options = {"max_epochs": 1, "use_distributed_sampler": False, **QUIET}
    trainer = Trainer(accelerator="cpu", strategy=strategy(), devices=ranks, **options)
    return trainer, MaskedLM(case.layers, case.width, case.vocabulary)


def _same_loss(first: MaskedLM, second: MaskedLM) -> None:
    if not isinstance(second.trainer.strategy, NoCommunication):
        torch.testing.assert_close(first.last_loss, second.last_loss)


def _compare(case: Case, ranks: int) -> list[Result]:
    tuned = partial(DDPStrategy, gradient_as_bucket_view=True, broadcast_buffers=False, bucket_cap_mb=case.bucket_mb)
    runs = [
        partial(_make, strategy, case, ranks)
        for strategy in (FastDDPStrategy, tuned, PackReduceUnpack, NoCommunication)
    ]
    generator = torch.Generator().manual_seed(int(os.environ["RANK"]))
    batches = torch.randint(case.vocabulary, (case.steps, *case.batch), generator=generator)
    ddp, packing, alone = step_ratios(runs, batches, check=_same_loss, rounds=_ROUNDS)
    where = f"{case.name}, {ranks} ranks"
    results = [
        Result(f"`fast_ddp` over tuned `ddp`, {where}", ddp, at_least=1.0),
        Result(f"`fast_ddp` over pack, reduce, unpack, {where}", packing, at_least=1.0),
        Result(f"no communication over tuned `ddp`, {where}", [a / b for a, b in zip(ddp, alone, strict=True)]),
    ]
    if case == HOST:  # by default, fast DDP shares buffers and has the ranks agree on a stream's end. DDP does neither.
        alike = partial(_make, partial(FastDDPStrategy, broadcast_buffers=False), case, ranks)
        sized = partial(DataLoader, batch_size=None)
        (ratios,) = step_ratios([alike, runs[1]], batches, check=_same_loss, rounds=_ROUNDS, loader=sized)
        name = f"the same, both without buffer broadcasts and on data with a length, {where}"
        results.insert(1, Result(name, ratios))
    if case == LINK:  # packing hides nothing
        hidden = [(whole - 1) / (whole - least) for whole, least in zip(packing, alone, strict=True)]
        results.append(Result(f"share of communication that `fast_ddp` hides, {where}", hidden))
    return results


def _on_two_and_four(case: Case) -> Iterator[Result]:
    for ranks in (2, 4):
        yield from on_ranks(partial(_compare, case, ranks), ranks)


def run(device: str) -> Iterator[Result | str]:
    if device != "cpu":
        return
    yield from _on_two_and_four(HOST)
    if subprocess.run(["sh", "-c", '"$@"', "sh", *_OWN_NETWORK, _SLOW_LINK]).returncode:
        yield f"| `fast_ddp`, {LINK.name} | skipped: it needs `unshare`, `ip`, `tc` and a network namespace | | |"
        return
    command = [*_OWN_NETWORK, f'{_SLOW_LINK} && exec "$@"', "sh", sys.executable, "-m", __name__]
    yield subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


if __name__ == "__main__":
    print(*_on_two_and_four(LINK), sep="\n")
