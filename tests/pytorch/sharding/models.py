"""A model with repeated blocks, a tie, a buffer, a scalar and sizes that two ranks cannot split evenly."""

import torch
from torch import nn

from lightning_hpu.utilities import gather_state_dict
from tests.models import Regression, rank, trainer


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(8, width), nn.Linear(width, 8)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Net(nn.Module):
    def __init__(self, width=5, depth=2):
        super().__init__()
        self.first, self.last = nn.Linear(8, 8), nn.Linear(8, 8)
        self.last.weight = self.first.weight
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.scale = nn.Parameter(torch.tensor(0.5))
        self.register_buffer("shift", torch.randn(8))

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = block(x)
        return self.last(x) * self.scale + self.shift.to(x.dtype)


def sgd(parameters):
    """Unlike Adam, it shows a gradient that is wrongly scaled."""
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.5)


class Model(Regression):
    def __init__(self, make_optimizer=None, make_net=Net):
        super().__init__(make_net, make_optimizer)


def run(strategy, method, model, *loaders, ckpt_path=None, **options):
    # Lightning deletes WORLD_SIZE when a run ends.
    runner = trainer(strategy=strategy, **({"devices": torch.hpu.device_count()} | options))
    runner.result = getattr(runner, method)(model, *loaders, ckpt_path=ckpt_path)
    return runner


def assert_weights(runner, expected, atol=1e-5):
    weights = gather_state_dict(runner.lightning_module)
    if rank() == 0:
        torch.testing.assert_close(weights, dict(expected.state_dict()), atol=atol, rtol=1e-4, check_dtype=atol < 1e-3)
