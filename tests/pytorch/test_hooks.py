"""A LightningModule and its batches are treated on a card as they are on the CPU."""

import inspect

import pytest
import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.core.hooks import CheckpointHooks, DataHooks, ModelHooks
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torch.nn.utils.rnn import pack_sequence

from lightning_hpu import GaudiConfig, SingleHPUStrategy
from tests.models import Regression, assert_same_weights, loader, trainer

pytestmark = pytest.mark.hpu

HOOKS = [name for kind in (ModelHooks, DataHooks, CheckpointHooks) for name in vars(kind) if name.startswith("on_")]
HOOKS += ["backward", "optimizer_step", "optimizer_zero_grad", "configure_gradient_clipping", "setup", "teardown"]


def recording(base, calls, names=HOOKS):
    def hook(name):
        def record(self, *args, **kwargs):
            calls.append((base.__name__, name))
            return getattr(base, name)(self, *args, **kwargs)

        record.__signature__ = inspect.signature(getattr(base, name))
        return record

    return type(base.__name__, (base,), {name: hook(name) for name in names if hasattr(base, name)})


class Data(LightningDataModule):
    def train_dataloader(self):
        return loader()

    val_dataloader = predict_dataloader = train_dataloader


@pytest.mark.parametrize("strategies", [("auto", "hpu_single"), ("auto", "hpu_fast_ddp")], ids=["single", "fast_ddp"])
def test_every_hook_runs_as_on_the_cpu(strategies, lazy):
    runs = []
    for accelerator, strategy in zip(("cpu", "hpu"), strategies, strict=True):
        runs.append(calls := [])
        model, data = recording(Regression, calls)(), recording(Data, calls)()
        made = trainer(accelerator, strategy=strategy, accumulate_grad_batches=2)
        for stage in (made.fit, made.validate, made.predict):
            stage(model, datamodule=data)
    assert runs[1] == runs[0] and runs[1].count(("Data", "on_after_batch_transfer")) == 24


@pytest.mark.parametrize("non_blocking", [False, True])
def test_what_a_hook_does_to_the_batch_on_the_card_is_kept(non_blocking):
    class Normalising(Regression):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            assert batch[0].device == self.device
            return [batch[0] * 3 - 1, batch[1]]

    model, reference = Normalising(), Normalising()
    trainer(strategy=SingleHPUStrategy(gaudi_config=GaudiConfig(non_blocking_data_copy=non_blocking))).fit(
        model, loader()
    )
    trainer("cpu").fit(reference, loader())
    assert_same_weights(model, reference)


def test_a_batchs_own_to_decides_and_is_called_once():
    class Partly:
        def __init__(self):
            self.x, self.kept, self.moves = torch.ones(1), torch.ones(1), 0

        def to(self, device):
            self.x, self.moves = self.x.to(device), self.moves + 1
            return self

    class Model(Regression):
        def predict_step(self, batch):
            packed, partly = batch
            return [x.device.type for x in (packed.data, packed.batch_sizes, partly.x, partly.kept)], partly.moves

    batch = [pack_sequence([torch.ones(2, 1), torch.ones(1, 1)]), Partly()]
    assert trainer().predict(Model(), iter([batch])) == [(["hpu", "cpu", "hpu", "cpu"], 1)]


def test_tensorboard_logs_the_graph_of_a_convolution(tmp_path):
    class Model(Regression):
        def forward(self, x):
            return self.net(x)

    model = Model(lambda: nn.Conv1d(4, 4, 1))
    model.example_input_array = torch.ones(4, 8)
    trainer(logger=TensorBoardLogger(tmp_path, log_graph=True)).fit(model, loader())
    assert b"aten::_convolution" in next(tmp_path.rglob("events.*")).read_bytes()
