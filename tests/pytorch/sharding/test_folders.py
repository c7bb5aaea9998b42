"""FSDP's sharded folders: Lightning's tools read them, earlier ones still open, and opening one runs no code."""

import inspect
import os
import pickle
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Trainer, callbacks
from torch import nn

from lightning_hpu.fabric import HPUFSDPStrategy
from lightning_hpu.pytorch.strategies import HPUFSDPStrategy as TrainerStrategy
from tests.fabric import loops
from tests.models import batches, loader, rank
from tests.processes import fork_ranks
from tests.pytorch.sharding.models import Net, assert_weights, run
from tests.pytorch.sharding.test_checkpoints import Scheduled, plain

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:.*found in sys.modules")


def consolidate(package, folder, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["consolidate", str(folder)])
    runpy.run_module(f"lightning.{package}.utilities.consolidate_checkpoint", run_name="__main__")
    return f"{folder}.consolidated"


def joined(count):
    pairs = zip(batches(count, of_rank=0), batches(count, of_rank=1), strict=True)
    return [[torch.cat(halves) for halves in zip(*pair, strict=True)] for pair in pairs]


def set_up(make_net=Net, seed=0):
    fabric = loops.fabric(HPUFSDPStrategy(state_dict_type="sharded"))
    model, optimizer = fabric.setup(*loops.model_and_optimizer(make_net, seed))
    return fabric, {"model": model, "optimizer": optimizer}


class Noting(nn.Linear):
    """Its state has a version, a buffer that differs between ranks, and containers that PyTorch would alter."""

    _version = 7

    def __init__(self):
        super().__init__(8, 8)
        self.register_buffer("seen", torch.zeros(2))

    def get_extra_state(self):
        return {"empty": {}, "by number": {1: self.seen}, "list": [self.seen, (1, 2), {}]}

    def set_extra_state(self, state):
        self.loaded = state

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        self.loaded_version = metadata.get("version")
        super()._load_from_state_dict(state, prefix, metadata, *rest)


@pytest.mark.skipif(not hasattr(callbacks, "WeightAveraging"), reason="It is new in Lightning 2.6.")
def test_weight_averaging_resumes_from_a_folder():
    def stop_and_resume(make_strategy, data, accelerator):
        """Resume with averaging, from a run with it and from one without."""
        for was_averaged in (True, False):
            saver = callbacks.ModelCheckpoint(f"{accelerator}-{was_averaged}")
            first = [saver, *[callbacks.EMAWeightAveraging(decay=0.7)] * was_averaged]
            options = {"accelerator": accelerator, "devices": 1 if accelerator == "cpu" else 2}
            run(make_strategy(), "fit", Scheduled(), data, callbacks=first, enable_checkpointing=True, **options)
            options |= {"callbacks": callbacks.EMAWeightAveraging(decay=0.7), "ckpt_path": saver.best_model_path}
            yield run(make_strategy(), "fit", Scheduled(), data, max_epochs=2, **options)

    def on_the_cpu():
        runs = stop_and_resume(lambda: "auto", loader(joined(2)), "cpu")
        torch.save([runner.lightning_module.state_dict() for runner in runs], "expected")

    def on_cards():
        runs = stop_and_resume(lambda: TrainerStrategy(state_dict_type="sharded"), loader(batches(2)), "hpu")
        for runner, weights in zip(runs, torch.load("expected"), strict=True):
            (expected := Scheduled()).load_state_dict(weights)
            assert_weights(runner, expected)

    fork_ranks(on_the_cpu)
    fork_ranks(on_cards, ranks=2)


def test_lightnings_tools_make_a_file_that_resumes(monkeypatch):
    def save():
        strategy = TrainerStrategy(state_dict_type="sharded")
        run(strategy, "fit", Scheduled(), loader(batches(3))).save_checkpoint("trainer")
        fabric, state = set_up()
        fabric.save("unstepped", state)
        loops.train(fabric, *state.values(), batches()[:3])
        fabric.save("fabric", state | {"step": 3})
        fabric, state = set_up(Noting)
        state["model"].seen += 1 + rank()
        fabric.save("noting", state)
        fabric.load("noting", state)
        return state["model"].loaded_version, state["model"].loaded

    seen = torch.ones(2)
    extra = {"empty": {}, "by number": {1: seen}, "list": [seen, (1, 2), {}]}
    for version, loaded in fork_ranks(save, ranks=2):
        assert version == 7
        torch.testing.assert_close(loaded, extra)
    torch.testing.assert_close(torch.load(consolidate("fabric", "noting", monkeypatch))["model"]["_extra_state"], extra)

    net, optimizer = loops.model_and_optimizer(Net, seed=1)
    optimizer.load_state_dict(torch.load(consolidate("fabric", "unstepped", monkeypatch))["optimizer"])
    saved = torch.load(consolidate("fabric", "fabric", monkeypatch))
    net.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    assert saved["optimizer"]["param_groups"][0]["params"] == list(dict(net.named_parameters()))
    for x, y in joined(6)[saved["step"] :]:
        optimizer.zero_grad()
        nn.functional.mse_loss(net(x), y).backward()
        optimizer.step()
    loops.assert_weights(net, loops.reference(2, Net)[0])

    file = consolidate("pytorch", "trainer", monkeypatch)
    for path in (file, "trainer"):
        loops.assert_weights(Scheduled.load_from_checkpoint(path), plain(1))

    def resume():
        for strategy in ("hpu_fsdp", "hpu_fast_ddp"):
            resumed = run(strategy, "fit", Scheduled(blank=True), loader(batches(3)), ckpt_path=file, max_epochs=2)
            assert_weights(resumed, plain(2))
        fabric, state = set_up(seed=1)
        fabric.load("fabric.consolidated", state)
        loops.train(fabric, *state.values(), batches()[3:])
        loops.assert_weights(state["model"], net)

    fork_ranks(resume, ranks=2)


def as_release_0_1_wrote(checkpoint, weights, optimizer, folder):
    """`weights` and `optimizer` are pairs of a name and a state dict within the checkpoint."""
    places = [(f"{weights[0]}.{key}", weights[1], key) for key in weights[1] if key.endswith(("weight", "bias"))]
    for index, state in optimizer[1]["state"].items():
        places += [(f"{optimizer[0]}.{index}.{key}", state, key) for key in state if state[key].dim()]
    dcp.save({name: container[key] for name, container, key in places}, checkpoint_id=folder, no_dist=True)
    for _, container, key in places:
        container[key] = container[key].to("meta")
    torch.save(checkpoint, Path(folder, "meta.pt"))


def test_the_folders_of_release_0_1_resume():
    def write():
        runner = Trainer(accelerator="cpu", max_epochs=1, logger=False, enable_checkpointing=False)
        runner.fit(Scheduled(), loader(joined(3)))
        runner.save_checkpoint("file")
        saved = torch.load("file")
        states = ("state_dict", saved["state_dict"]), ("optimizer_0", saved["optimizer_states"][0])
        as_release_0_1_wrote(saved, *states, "trainer")
        net, optimizer = loops.model_and_optimizer(Net)
        for x, y in joined(6)[:3]:
            optimizer.zero_grad()
            nn.functional.mse_loss(net(x), y).backward()
            optimizer.step()
        saved = {"model": net.state_dict(), "optimizer": optimizer.state_dict()}
        as_release_0_1_wrote(saved | {"step": 3}, *saved.items(), "fabric")

    def resume():
        resumed = run("hpu_fsdp", "fit", Scheduled(blank=True), loader(batches(3)), ckpt_path="trainer", max_epochs=2)
        assert_weights(resumed, plain(2))
        fabric, state = set_up(seed=1)
        assert fabric.load("fabric", {"model": state["model"]}) == {"step": 3}
        assert fabric.load("fabric", state) == {"step": 3}
        loops.train(fabric, *state.values(), batches()[3:])
        loops.assert_weights(state["model"], loops.reference(2, Net)[0])

    fork_ranks(write, cards=0)
    loops.assert_weights(Scheduled.load_from_checkpoint("trainer"), plain(1))
    fork_ranks(resume, ranks=2)


class MakesFolder:
    """Unpickling it leaves a trace."""

    def __reduce__(self):
        return os.makedirs, ("trace", 0o777, True)


@pytest.mark.hpu
def test_opening_a_folder_runs_no_code_unless_it_is_trusted():
    fabric, state = set_up()
    takes_argument = "weights_only" in inspect.signature(fabric.load).parameters  # since Lightning 2.6

    def load(folder, **options):
        return (fabric.load if takes_argument else fabric.strategy.load_checkpoint)(folder, state, **options)

    fabric.save("plain", state)
    assert load("plain", weights_only=True) == {}
    fabric.save("in the rest", state | {"note": MakesFolder()})
    shutil.copytree("plain", "in the index")
    index = dcp.FileSystemReader("plain").read_metadata()
    index.note = MakesFolder()
    Path("in the index", ".metadata").write_bytes(pickle.dumps(index))
    state["optimizer"].param_groups[0]["note"] = MakesFolder()
    fabric.save("in an item", state)

    for folder in ("in the rest", "in the index", "in an item"):
        for options in ({}, {"weights_only": True}):
            with pytest.raises(pickle.UnpicklingError, match="weights_only"):
                load(folder, **options)
        with pytest.raises(pickle.UnpicklingError, match="weights_only"):
            Scheduled.load_from_checkpoint(folder)
        assert not os.path.exists("trace")
        load(folder, weights_only=False)
        os.rmdir("trace")


@pytest.mark.hpu
def test_a_key_that_lightnings_tool_would_take_for_the_weights_is_refused():
    class Naming(Scheduled):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["model"] = "small"

    runner = run(TrainerStrategy(state_dict_type="sharded"), "fit", Naming(), loader(batches(1)))
    with pytest.raises(MisconfigurationException, match="needs the key `model`"):
        runner.save_checkpoint("folder")
