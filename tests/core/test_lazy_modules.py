"""In lazy mode, models and checkpoints are as portable and as safe as in eager mode."""

import copy
import io
import os
import pickle
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.fabric.plugins import TorchCheckpointIO
from lightning.fabric.utilities.load import _lazy_load

from tests.models import assert_same_weights, batches, loader, mlp, trainer
from tests.processes import BARE, fork_ranks

X = batches()[0][0]


class Plain(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        return (self(batch[0]) - batch[1]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


def train_and_save(**options):
    made = trainer(**options)
    made.fit(model := Plain(), loader())
    made.save_checkpoint("model.ckpt")
    return model


def trained_under_fabric():
    fabric, model = L.Fabric(accelerator="hpu", devices=1), mlp()
    wrapped, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 0.1))
    fabric.backward(wrapped(fabric.to_device(X)).sum())
    optimizer.step()
    return model.to("cpu")


def test_a_trained_model_exports_and_pickles_for_a_machine_without_the_bridge():
    has_torchscript = hasattr(torch.jit, "script")  # torch 2.16 has none

    def export():
        models = [train_and_save(), Plain.load_from_checkpoint("model.ckpt"), trained_under_fabric()]
        models.append(copy.deepcopy(models[-1]))
        for number, model in enumerate(models):
            if has_torchscript:
                scripted = model.to_torchscript() if isinstance(model, Plain) else torch.jit.script(model)
                scripted.save(f"{number}.script")
                torch.jit.trace(getattr(model, "net", model), X).save(f"{number}.trace")
            torch.export.save(torch.export.export(model, (X,)), f"{number}.pt2")
            Path(f"{number}.pickle").write_bytes(pickle.dumps(model))
        return [model(X).tolist() for model in models]

    for number, expected in enumerate(*fork_ranks(export, lazy=True)):
        opened = [torch.jit.load(f"{number}.{kind}") for kind in ("script", "trace") if has_torchscript]
        opened += [torch.export.load(f"{number}.pt2").module(), pickle.loads(Path(f"{number}.pickle").read_bytes())]
        for model in opened:
            torch.testing.assert_close(model(X), torch.tensor(expected))


@pytest.mark.hpu(lazy=True, env=BARE)
def test_the_bare_bridge_gets_into_pickles_and_refuses_lazily_loaded_weights():
    for model in (mlp(), torch.nn.Linear(1, 1).to("cpu")):  # by its hooks, and by an attribute of each parameter
        assert b"habana_frameworks" in pickle.dumps(model)
    torch.save(model.state_dict(), "weights.pt")
    with pytest.raises(RuntimeError, match="NotYetLoadedTensor"):
        model.load_state_dict(_lazy_load("weights.pt"))


@pytest.mark.hpu
def test_lazily_loaded_weights_load_before_and_after_the_set_up(lazy):
    fabric, saved = L.Fabric(accelerator="hpu", devices=1), mlp()
    torch.save(saved.state_dict(), "weights.pt")
    with fabric.init_module():
        on_the_card = mlp()
    for model in (mlp(), on_the_card, fabric.setup(mlp())):
        model.load_state_dict(_lazy_load("weights.pt"))
        assert_same_weights(model, saved)


@pytest.mark.skipif(L.__version__ < "2.6", reason="Lightning restricts its reader from 2.6 on")
@pytest.mark.hpu
def test_no_reader_runs_the_code_in_a_checkpoint_unless_told_to(lazy):
    model = train_and_save(plugins=TorchCheckpointIO())  # in lazy mode, with the bridge's own `torch.save`
    assert_same_weights(Plain.load_from_checkpoint("model.ckpt"), model)
    torch.save(torch.load("model.ckpt") | {"note": MakesAFolder()}, "code.ckpt")
    readers = [
        lambda: Plain.load_from_checkpoint("code.ckpt"),
        lambda: Plain.load_from_checkpoint(io.BytesIO(Path("code.ckpt").read_bytes())),
        lambda: L.LightningDataModule.load_from_checkpoint("code.ckpt"),
        lambda: trainer().fit(Plain(), loader(), ckpt_path="code.ckpt"),
        lambda: trainer(plugins=TorchCheckpointIO()).fit(Plain(), loader(), ckpt_path="code.ckpt"),
        lambda: trainer("cpu").fit(Plain(), loader(), ckpt_path="code.ckpt"),
    ]
    for options in ({"accelerator": "hpu"}, {"accelerator": "hpu", "plugins": TorchCheckpointIO()}):
        fabric = L.Fabric(devices=1, **options)
        readers += [lambda f=fabric: f.load("code.ckpt"), lambda f=fabric: f.load_raw("code.ckpt", Plain())]
    for read in readers:
        with pytest.raises(pickle.UnpicklingError):
            read()
    assert not os.path.exists("made")
    assert_same_weights(Plain.load_from_checkpoint("code.ckpt", weights_only=False), model)
    assert os.path.exists("made")
