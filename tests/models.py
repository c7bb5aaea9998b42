"""Small LightningModules, and the plain PyTorch loop that they are compared with."""

import os

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


def trainer(accelerator="hpu", **options):
    # Lightning deletes the variable when a run ends.
    devices = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
    defaults = {"devices": devices, "max_epochs": 1, "num_sanity_val_steps": 0, "use_distributed_sampler": False}
    return Trainer(accelerator=accelerator, **(QUIET | defaults | options))


def rank():
    return int(os.environ.get("RANK", 0))


def batches(count=6, size=4, of_rank=None):
    """Each rank has different data."""
    generator = torch.Generator().manual_seed(100 + (rank() if of_rank is None else of_rank))
    return [[torch.randn(size, 8, generator=generator) for _ in "xy"] for _ in range(count)]


def loader(items=None):
    return DataLoader(batches() if items is None else items, batch_size=None, generator=torch.Generator())


def mlp(*middle):
    return nn.Sequential(nn.Linear(8, 8), *middle, nn.Tanh(), nn.Linear(8, 8))


class Regression(LightningModule):
    def __init__(self, make_net=mlp, make_optimizer=None):
        super().__init__()
        torch.manual_seed(0)
        self.net = make_net()
        self.make_optimizer = make_optimizer or (lambda p: torch.optim.AdamW(p, lr=0.05, weight_decay=0.1))
        self.losses = []

    def loss(self, batch, batch_idx=0, of_rank=0):
        return F.mse_loss(self.net(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch, batch_idx, self.global_rank)
        self.losses.append(loss.detach())
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch, batch_idx), sync_dist=True)

    def predict_step(self, batch, batch_idx):
        return self.net(batch[0])

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


class WithOwnExpert(Regression):
    """Each rank has an expert and a running sum of its own, and tells DDP so."""

    def __init__(self, of_rank=None):
        super().__init__()
        torch.manual_seed(rank() if of_rank is None else of_rank)
        self.expert = nn.Linear(8, 8)
        self.register_buffer("total", torch.randn(8))
        self._ddp_params_and_buffers_to_ignore = ["expert.weight", "expert.bias", "total"]

    def forward(self, x):
        self.total += x.sum(0)
        return self.expert(self.net(x))

    def loss(self, batch, batch_idx=0, of_rank=0):
        return F.mse_loss(self(batch[0]), batch[1])

    @classmethod
    def trained_in_plain_pytorch(cls, frozen_steps=0):
        """This rank's model, of two."""
        models = [cls(of_rank) for of_rank in range(2)]
        models[1].net = models[0].net
        optimizer = models[0].make_optimizer(nn.ModuleList(models).parameters())
        for index, pair in enumerate(zip(batches(of_rank=0), batches(of_rank=1), strict=True)):
            for model, batch in zip(models, pair, strict=True):
                model.expert.requires_grad_(index >= frozen_steps)
                model.loss(batch).backward()
            for parameter in models[0].net.parameters():
                parameter.grad /= 2
            optimizer.step()
            optimizer.zero_grad()
        return models[rank()]


def train_in_plain_pytorch(model, ranks=1, accumulate=1, clip=None, count=6, before_batch=None):
    """One process on the CPU, on the batches of all ranks together."""
    optimizer = model.configure_optimizers()
    data = [batches(count, of_rank=r) for r in range(ranks)]
    for index in range(count):
        if before_batch:
            before_batch(index, optimizer)
        (sum(model.loss(data[r][index], index, r) for r in range(ranks)) / ranks / accumulate).backward()
        if (index + 1) % accumulate == 0 or index + 1 == count:
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
            optimizer.zero_grad()
    return model


def with_line_search():
    return Regression(mlp, lambda p: torch.optim.LBFGS(p, max_iter=4, line_search_fn="strong_wolfe"))


def search_in_plain_pytorch(steps):
    """L-BFGS on the first batches of two ranks together."""
    model = with_line_search()
    optimizer = model.configure_optimizers()

    def closure():
        optimizer.zero_grad()
        loss = sum(model.loss(batches(1, of_rank=r)[0]) for r in range(2)) / 2
        loss.backward()
        return loss

    for _ in range(steps):
        optimizer.step(closure)
    return model


def assert_same_weights(actual, expected, atol=1e-5):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), atol=atol, rtol=1e-4, check_device=False)
