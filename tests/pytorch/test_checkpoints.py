import multiprocessing
import os
import pickle
import signal

import pytest
import torch
from torch import nn

from lightning_hpu import GaudiConfig, HPUCheckpointIO, SingleHPUStrategy
from tests.models import Regression, assert_same_weights, batches, loader, mlp, train_in_plain_pytorch, trainer
from tests.processes import fork_ranks


def tied():
    net = mlp()
    net[-1].weight = net[0].weight
    return net


def train_half(start, resume_from=None, save_to=None, make_optimizer=None, accelerator="hpu", **switches):
    model = Regression(tied, make_optimizer)
    strategy = SingleHPUStrategy(gaudi_config=GaudiConfig(**switches)) if accelerator == "hpu" else "auto"
    made = trainer(accelerator, strategy=strategy, max_epochs=1 + start // 3)
    made.fit(model, loader(batches()[start : start + 3]), ckpt_path=resume_from)
    if save_to:
        made.save_checkpoint(save_to)
    return model.state_dict()


def assert_unbroken(state):
    torch.testing.assert_close(
        dict(state), dict(train_in_plain_pytorch(Regression(tied)).state_dict()), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(
    ("lazy", "switches"),
    [
        (False, {}),
        (True, {}),
        (True, {"use_hpu_graphs": True, "use_fused_adam": True}),
        (False, {"torch_compile": True, "use_fused_adam": True}),
    ],
)
def test_a_checkpoint_from_the_card_opens_and_resumes_without_a_bridge(lazy, switches):
    def train():
        class SavesWhileOnTheCard(Regression):
            def on_train_epoch_end(self):
                self.trainer.save_checkpoint("hpu.ckpt")

        strategy = SingleHPUStrategy(gaudi_config=GaudiConfig(**switches))
        trainer(strategy=strategy).fit(SavesWhileOnTheCard(tied), loader(batches()[:3]))

    fork_ranks(train, lazy=lazy)
    checkpoint = torch.load("hpu.ckpt", weights_only=True)
    weights, (optimizer,) = checkpoint["state_dict"], checkpoint["optimizer_states"]
    assert list(weights) == list(Regression(tied).state_dict())
    assert weights["net.0.weight"].data_ptr() == weights["net.2.weight"].data_ptr()
    assert {(state["step"].item(), state["exp_avg"].device.type) for state in optimizer["state"].values()} == {
        (3, "cpu")
    }
    assert_unbroken(train_half(3, resume_from="hpu.ckpt", accelerator="cpu"))


@pytest.mark.parametrize("use_fused_adam", [False, True])
def test_a_checkpoint_from_the_cpu_resumes_on_the_card(use_fused_adam, lazy):
    train_half(0, save_to="cpu.ckpt", accelerator="cpu")
    assert_unbroken(*fork_ranks(lambda: train_half(3, "cpu.ckpt", use_fused_adam=use_fused_adam), lazy=lazy))


@pytest.mark.hpu
@pytest.mark.parametrize("fused_first", [False, True])
def test_the_step_count_moves_between_stock_adamw_and_the_users_own_fused_one(fused_first):
    from habana_frameworks.torch.hpex.optimizers import FusedAdamW

    optimizers = [None, lambda parameters: FusedAdamW(parameters, lr=0.05, eps=1e-8, weight_decay=0.1)]
    train_half(0, save_to="first.ckpt", make_optimizer=optimizers[fused_first])
    assert_unbroken(train_half(3, "first.ckpt", make_optimizer=optimizers[not fused_first]))


@pytest.mark.hpu(lazy=True)
def test_loading_stays_restricted_in_lazy_mode():
    HPUCheckpointIO().save_checkpoint({"code": nn.Linear(1, 1)}, "untrusted.ckpt")
    with pytest.raises(pickle.UnpicklingError):
        HPUCheckpointIO().load_checkpoint("untrusted.ckpt")


def test_a_kill_during_a_save_leaves_the_previous_checkpoint(tmp_path):
    def save_and_die():
        def half(checkpoint, file):
            file.write(b"half"), file.flush(), os.kill(os.getpid(), signal.SIGKILL)

        torch.serialization.save = half
        io.save_checkpoint({"step": 2}, path)

    io, path = HPUCheckpointIO(), tmp_path / "run [1]" / "last.ckpt"
    io.save_checkpoint({"step": 1}, path)
    process = multiprocessing.get_context("fork").Process(target=save_and_die)
    process.start()
    process.join(30)
    assert (process.exitcode, io.load_checkpoint(path)) == (-signal.SIGKILL, {"step": 1})
    io.save_checkpoint({"step": 3}, path)
    assert os.listdir(path.parent) == ["last.ckpt"]


@pytest.mark.hpu
def test_weights_load_into_a_model_on_the_card():
    train_half(0, save_to="cpu.ckpt", accelerator="cpu")
    model = Regression(tied)
    trainer().validate(model, loader(), ckpt_path="cpu.ckpt", verbose=False)
    assert_same_weights(model, train_in_plain_pytorch(Regression(tied), count=3))
