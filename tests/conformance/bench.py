"""What a feature is written against: a small model, and data that is split among the ranks or joined."""

from dataclasses import dataclass

import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.nn import functional as F
from torch.utils.data import IterableDataset

from lightning_hpu._core.parallel import shards
from tests import models
from tests.pytorch.sharding.models import Net

RATE = 1.0


class Model(LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = Net()
        self.seen = {}

    def forward(self, x):
        return self.net(x)

    def loss(self, batch):
        return F.mse_loss(self(batch[0]).float(), batch[1].float()) / 10  # so that float16 skips no step

    def training_step(self, batch):
        return self.loss(batch)

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch), sync_dist=True, batch_size=len(batch[0]))

    def test_step(self, batch):
        self.log("test_loss", self.loss(batch), sync_dist=True, batch_size=len(batch[0]))

    def predict_step(self, batch):
        return self(batch[0]).float()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), RATE, momentum=0.5, weight_decay=0.02)


class Manual(Model):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


@dataclass
class Bench:
    """One rank gets the batches of two, joined."""

    accelerator: str
    strategy: str
    precision: str
    ranks: int

    def trainer(self, **options):
        defaults = {"strategy": self.strategy, "precision": self.precision, "devices": self.ranks, "max_epochs": 2}
        return models.trainer(self.accelerator, **(defaults | options))

    def batches(self, count=3):
        if self.ranks == 2:
            return models.batches(count)
        pairs = zip(models.batches(count, of_rank=0), models.batches(count, of_rank=1), strict=True)
        return [[torch.cat(parts) for parts in zip(*pair, strict=True)] for pair in pairs]

    def loader(self, count=3):
        return models.loader(self.batches(count))

    def fit(self, model, data=None, validate=False, ckpt_path=None, **options):
        """What training has changed, and what the module has noted in `seen`."""
        self.last = self.trainer(**options)
        validation = self.loader(2) if validate else None
        self.last.fit(model, self.loader() if data is None else data, validation, ckpt_path=ckpt_path)
        metrics = {name: value for name, value in self.last.callback_metrics.items() if name.startswith("val_")}
        return {"change": change(model), **metrics, **model.seen}


def change(model):
    """Of the weights, whole, on every rank."""
    torch.manual_seed(0)
    start = Net().named_parameters()
    now = dict(model.net.named_parameters())
    with torch.no_grad():
        return nn.utils.parameters_to_vector(shards.whole(now[name]).float().cpu() - value for name, value in start)
