"""What the features of both tables are written against: small networks, and data that is split or joined."""

from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional as F
from torch.utils.data import IterableDataset

from lightning_hpu._core.parallel import shards
from tests import models
from tests.pytorch.sharding.models import Block, Net

TENSOR_PARALLEL = "hpu_model_parallel"
RATE = 1.0
LIMIT = 0.05  # well under the gradient's norm
ROWS = 4  # of one rank's batch
LARGE = [999.0, 1001.0, 2023.0, 4099.0]  # bfloat16 rounds all of these, and float16 the last


class Features(dict):
    """The rows of a table by their names. As a decorator, it adds a function under its docstring."""

    def __call__(self, function):
        self[function.__doc__] = function
        return function


@dataclass
class Bench:
    """The setting of one column. A single rank gets the batches of two, joined."""

    accelerator: str
    strategy: str
    precision: str
    ranks: int

    @property
    def shares(self):
        """How many ranks read different data. Two that split the layers get the joined batches, as one does."""
        return 1 if self.strategy == TENSOR_PARALLEL else self.ranks

    def batches(self, count=3):
        if self.shares == 2:
            return models.batches(count)
        pairs = zip(models.batches(count, of_rank=0), models.batches(count, of_rank=1), strict=True)
        return [[torch.cat(parts) for parts in zip(*pair, strict=True)] for pair in pairs]

    def loader(self, count=3):
        return models.loader(self.batches(count))

    @contextmanager
    def redundancy_free_sgd(self):
        """Give a maker of `sgd` as a `ZeroRedundancyOptimizer`, which needs a process group. The reference is `sgd`."""
        is_alone = (self.accelerator, self.ranks) == ("hpu", 1)
        if is_alone:
            dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)

        def make(parameters):
            plain = sgd(parameters)
            return ZeroRedundancyOptimizer(plain.param_groups[0]["params"], type(plain), **plain.defaults)

        try:
            yield make if self.accelerator == "hpu" else sgd
        finally:
            if is_alone:
                dist.destroy_process_group()

    def unequal_batches(self):
        """Give the ranks two and four batches. They make three steps, and the last takes both from rank 1."""
        short, long = models.batches(2, of_rank=0), models.batches(4, of_rank=1)
        if self.shares == 2:
            return (short, long)[models.rank()]
        return [list(map(torch.cat, zip(*pair, strict=True))) for pair in zip([*short, long[3]], long, strict=False)]


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


class WithStatistics(Net):
    """Keeps a saved and an unsaved running mean. On a joined batch it acts as two ranks do that follow rank 0."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(8, momentum=0.5)
        self.register_buffer("centre", torch.zeros(8), persistent=False)

    def forward(self, x):
        centred = (x - self.centre).to(self.norm.weight.dtype)
        if not self.training:
            return super().forward(self.norm(centred))
        self.centre.lerp_(2 * x[:ROWS].mean(0).to(self.centre.dtype), 0.5)
        first, *others = centred.split(ROWS)
        others = [F.batch_norm(rows, None, None, self.norm.weight, self.norm.bias, training=True) for rows in others]
        return super().forward(torch.cat([self.norm(first), *others]))


class WithIdleBlock(Net):
    """Runs its second block in the first pass alone."""

    passes = 0

    def forward(self, x):
        self.passes += 1
        x = self.blocks[0](self.first(x))
        if self.passes == 1:
            x = self.blocks[1](x)
        return self.last(x) * self.scale


def network(kind=Net):
    torch.manual_seed(0)
    return kind()


def split_blocks(model, mesh):
    """Split each block's layers over two cards, unevenly, unless that has been done."""
    for block in model.modules():
        if isinstance(block, Block) and not shards.is_sharded(block.up.weight):
            plan = {"up": ColwiseParallel(use_local_output=False), "down": RowwiseParallel()}
            parallelize_module(block, mesh["tensor_parallel"], plan)
    return model


def sgd(parameters):
    return torch.optim.SGD(parameters, RATE, momentum=0.5, weight_decay=0.02)


def error(output, target):
    return F.mse_loss(output.float(), target.float()) / 10  # so that float16 skips no step


def probe():
    """Return an input that is the same on every rank."""
    return models.batches(1, of_rank=7)[0][0]


@torch.no_grad()
def step_by_hand(parameters):
    """Take a step of fixed length, to which the loss scale of `16-mixed` makes no difference."""
    for parameter in parameters:
        parameter -= parameter.grad / parameter.grad.norm() / 5
        parameter.grad = None


@torch.no_grad()
def change_of(net):
    """Return how far the weights have moved from their start, whole and on every rank."""
    now = dict(net.named_parameters())
    start = network().named_parameters()
    return nn.utils.parameters_to_vector(shards.whole(now[name]).float().cpu() - value for name, value in start)


def named(prefix, results):
    return {f"{prefix} {name}": value for name, value in results.items()}
