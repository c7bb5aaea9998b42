import os
from contextlib import nullcontext

import pytest
import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_hpu.pytorch.strategies import HPUDeepSpeedStrategy, HPUFSDPStrategy
from tests.models import batches, loader, train_in_plain_pytorch
from tests.processes import fork_ranks
from tests.pytorch.sharding.models import Model, Net, assert_weights, run, sgd

STRATEGIES = {
    "zero 1": lambda: HPUDeepSpeedStrategy(stage=1),
    "zero 2 offload": lambda: HPUDeepSpeedStrategy(stage=2, offload_optimizer=True),
    "zero 3": lambda: HPUDeepSpeedStrategy(stage=3),
    "fsdp file": HPUFSDPStrategy,
    "fsdp folder": lambda: HPUFSDPStrategy(state_dict_type="sharded"),
    "fsdp folder offload": lambda: HPUFSDPStrategy(state_dict_type="sharded", cpu_offload=True),
}


class Scheduled(Model):
    """With a frozen layer and a falling rate. `blank` spoils all that a checkpoint must restore."""

    def __init__(self, blank=False):
        super().__init__()
        self.net.blocks[0].up.requires_grad_(False)
        for tensor in self.state_dict().values() if blank else ():
            tensor.fill_(3)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}]


def plain(epochs):
    model = Scheduled()
    (optimizer,), (schedule,) = model.configure_optimizers()
    for pair in list(zip(batches(3, of_rank=0), batches(3, of_rank=1), strict=True)) * epochs:
        (sum(map(model.loss, pair)) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule["scheduler"].step()
    return model


def assert_validates(strategy, path, expected):
    runner = run(strategy, "validate", Scheduled(blank=True), loader(batches(1, of_rank=0)), ckpt_path=path)
    assert runner.result[0]["val_loss"] == pytest.approx(expected.loss(batches(1, of_rank=0)[0]).item(), abs=1e-5)
    return runner


def save_resume_and_validate(names, folder):
    for name in names:
        strategy, path = STRATEGIES[name], folder / name / "last.ckpt"
        saving = {"callbacks": [ModelCheckpoint(path.parent, save_last=True)], "enable_checkpointing": True}
        run(strategy(), "fit", Scheduled(), loader(batches(3)), max_epochs=2, **saving)
        assert sorted(os.listdir(path.parent)) == ["epoch=1-step=6.ckpt", "last.ckpt"]
        assert path.is_file() == (name == "fsdp file")
        resumed = run(strategy(), "fit", Scheduled(blank=True), loader(batches(3)), ckpt_path=path, max_epochs=3)
        assert_weights(resumed, plain(3))
        assert_validates(strategy(), path, plain(2)).save_checkpoint(path.with_name("validated.ckpt"))

        resumed.validate(resumed.lightning_module, loader(), verbose=False)
        resumed.save_checkpoint(path.with_name("later.ckpt"))
        resumed.save_checkpoint(path.with_name("weights.ckpt"), weights_only=True)
        again = Scheduled(blank=True)
        later = run(strategy(), "fit", again, loader(batches(3)), ckpt_path=path.with_name("later.ckpt"), max_epochs=4)
        assert_weights(later, plain(4))
        later.validate(again, loader(), ckpt_path=path, verbose=False)
        assert_weights(later, plain(2))


@pytest.mark.parametrize(
    ("names", "lazy"),
    [(list(STRATEGIES)[:3], True), (list(STRATEGIES)[3:], False)],
    ids=["zero", "fsdp"],
)
def test_save_resume_and_validate_also_on_another_number_of_cards(names, lazy, tmp_path):
    fork_ranks(lambda: save_resume_and_validate(names, tmp_path), ranks=2, lazy=lazy)

    def on_one_card():
        for name in names:
            other = STRATEGIES[names[names.index(name) - 1]]
            assert_validates(other(), tmp_path / name / "last.ckpt", plain(2))
            assert_validates(other(), tmp_path / name / "validated.ckpt", plain(2))
            if "fsdp" in name:
                pairs = zip(batches(3, of_rank=0), batches(3, of_rank=1), strict=True)
                joined = loader([[torch.cat(halves) for halves in zip(*pair, strict=True)] for pair in pairs])
                start = {"ckpt_path": tmp_path / name / "last.ckpt", "max_epochs": 3}
                assert_weights(run(other(), "fit", Scheduled(blank=True), joined, **start), plain(3))

    fork_ranks(on_one_card, lazy=lazy)
    # Without shards, a checkpoint opens where there is no bridge.
    weights = torch.load(
        tmp_path / ("fsdp file" if "fsdp file" in names else "zero 3") / "weights.ckpt", weights_only=True
    )
    weights = weights["state_dict"]
    torch.testing.assert_close(dict(weights), dict(plain(3).state_dict()), atol=1e-5, rtol=1e-4)
    assert weights["net.first.weight"].data_ptr() == weights["net.last.weight"].data_ptr()


@pytest.mark.hpu(ranks=2)
def test_a_run_moves_between_strategies_by_an_ordinary_file(tmp_path):
    path = tmp_path / "run.ckpt"
    for epochs, strategy in enumerate(("hpu_fast_ddp", "hpu_fsdp", "hpu_ddp"), start=1):
        start = path if epochs > 1 else None
        model = Scheduled(blank=epochs > 1)
        runner = run(strategy, "fit", model, loader(batches(3)), ckpt_path=start, max_epochs=epochs)
        runner.save_checkpoint(path)
    assert_weights(runner, plain(3))

    run("hpu_fast_ddp", "fit", Model(sgd), loader()).save_checkpoint(path)
    with pytest.raises(MisconfigurationException, match="load_full_weights=True"):
        run("hpu_deepspeed", "fit", Model(sgd), loader(), ckpt_path=path, max_epochs=2)
    with pytest.warns(match="starts anew") if runner.is_global_zero else nullcontext():
        strategy = HPUDeepSpeedStrategy(stage=3, load_full_weights=True)
        runner = run(strategy, "fit", Model(sgd), loader(), ckpt_path=path, max_epochs=2)
    assert_weights(runner, train_in_plain_pytorch(train_in_plain_pytorch(Model(sgd), 2), 2))


@pytest.mark.hpu
def test_a_failed_save_and_a_wrong_path_lose_nothing(tmp_path, monkeypatch):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "notes.txt").write_text("kept")
    for name in ("zero 3", "fsdp folder"):
        runner = run(STRATEGIES[name](), "fit", Scheduled(), loader(batches(1)))
        runner.save_checkpoint(path := tmp_path / name)
        before = {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}
        with monkeypatch.context() as patch, pytest.raises(BaseException, match="Disk full"):
            for owner in (torch, torch.serialization):
                patch.setattr(owner, "save", disk_full)
            runner.save_checkpoint(path)
        assert before == {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}
        with pytest.raises(IsADirectoryError, match="Choose another path"):
            runner.save_checkpoint(tmp_path / "mine")
        with pytest.raises(FileNotFoundError, match="checkpoint"):
            run(STRATEGIES[name](), "validate", Model(), loader(), ckpt_path=tmp_path / "mine")
        with pytest.raises(RuntimeError, match=r"blocks\.0\.up\.weight"):
            run(STRATEGIES[name](), "validate", Model(make_net=lambda: Net(width=6)), loader(), ckpt_path=path)
    assert os.listdir(tmp_path / "mine") == ["notes.txt"]


def disk_full(*args, **kwargs):
    raise OSError("Disk full")
