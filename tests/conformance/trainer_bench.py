"""The LightningModule and the Trainer that the Trainer's features are written against."""

from lightning.pytorch import LightningModule

from lightning_hpu import HPUModelParallelStrategy
from tests import models
from tests.conformance.bench import TENSOR_PARALLEL, Bench, change_of, error, network, sgd, split_blocks
from tests.pytorch.sharding.models import Net


class Model(LightningModule):
    kind = Net

    def __init__(self):
        super().__init__()
        self.net = network(self.kind)
        self.seen = {}

    def forward(self, x):
        return self.net(x)

    def loss(self, batch):
        return error(self(batch[0]), batch[1])

    def training_step(self, batch):
        return self.loss(batch)

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch), sync_dist=True, batch_size=len(batch[0]))

    def test_step(self, batch):
        self.log("test_loss", self.loss(batch), sync_dist=True, batch_size=len(batch[0]))

    def predict_step(self, batch):
        return self(batch[0]).float()

    def configure_optimizers(self):
        return sgd(self.parameters())


class Manual(Model):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False


class Splitting(HPUModelParallelStrategy):
    """Splits the blocks as `configure_model` would. That hook itself would change what the other columns run."""

    def setup(self, trainer):
        with self.model_sharded_context():
            split_blocks(self.lightning_module, self.device_mesh)
        super().setup(trainer)


class TrainerBench(Bench):
    def trainer(self, **options):
        strategy = Splitting() if self.strategy == TENSOR_PARALLEL else self.strategy
        defaults = {"strategy": strategy, "precision": self.precision, "devices": self.ranks, "max_epochs": 2}
        return models.trainer(self.accelerator, **(defaults | options))

    def fit(self, model, data=None, validate=False, ckpt_path=None, **options):
        """Return what training has changed, and what the module has noted in `seen`."""
        self.last = self.trainer(**options)
        validation = self.loader(2) if validate else None
        self.last.fit(model, self.loader() if data is None else data, validation, ckpt_path=ckpt_path)
        metrics = {name: value for name, value in self.last.callback_metrics.items() if name.startswith("val_")}
        return {"change": change(model), **metrics, **model.seen}


def change(model):
    return change_of(model.net)
