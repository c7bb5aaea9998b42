import importlib
import os
import sys
from pathlib import Path

import pytest
import torch
from lightning.fabric import Fabric
from lightning.fabric.plugins import MixedPrecision
from lightning.fabric.utilities.exceptions import MisconfigurationException

import lightning_hpu
from lightning_hpu import emulator
from lightning_hpu.fabric import (
    GaudiConfig,
    HPUAccelerator,
    HPUDDPStrategy,
    HPUFastDDPStrategy,
    HPUFSDPStrategy,
    HPUParallelStrategy,
    HPUPrecision,
    SingleHPUStrategy,
)
from tests.fabric.loops import fabric, model_and_optimizer, train
from tests.models import loader, mlp
from tests.processes import ROOT, finish, free_port, python, start


@pytest.mark.hpu(cards=2)
def test_fabric_chooses_as_the_trainer_does():
    for options, kind in [
        ({}, HPUFastDDPStrategy),
        ({"devices": 1}, SingleHPUStrategy),
        ({"accelerator": HPUAccelerator(), "devices": 1}, SingleHPUStrategy),
        ({"strategy": "single_hpu"}, SingleHPUStrategy),
        ({"strategy": SingleHPUStrategy(), "plugins": HPUPrecision("bf16-mixed")}, SingleHPUStrategy),
        ({"strategy": "ddp"}, HPUDDPStrategy),
        ({"strategy": "ddp_find_unused_parameters_true"}, HPUDDPStrategy),
        ({"strategy": "hpu_parallel"}, HPUParallelStrategy),
        ({"strategy": "fast_ddp"}, HPUFastDDPStrategy),
        ({"strategy": "fsdp"}, HPUFSDPStrategy),
    ]:
        made = Fabric(**options)
        assert (type(made.strategy), made.device) == (kind, torch.device("hpu", 0)), options
    assert Fabric(accelerator="cpu").device.type == "cpu"
    assert not torch.hpu.is_initialized()


def test_without_a_card_fabric_is_as_it_was():
    assert Fabric().device.type == "cpu"
    with pytest.raises(MisconfigurationException, match="LIGHTNING_HPU_EMULATE"):
        Fabric(accelerator="hpu")


@pytest.mark.hpu(cards=2)
def test_refusals_name_the_remedy():
    for options, message in [
        ({"strategy": "deepspeed"}, "cannot drive an HPU.*hpu_fsdp"),
        ({"strategy": "dp"}, "cannot drive an HPU.*hpu_fast_ddp"),
        ({"strategy": "fast_ddp", "accelerator": "cpu"}, 'such as "ddp"'),
        ({"strategy": "hpu_single", "devices": 2}, "drives one card"),
        ({"strategy": lightning_hpu.HPUDDPStrategy()}, "from `lightning_hpu.fabric`"),
        ({"plugins": lightning_hpu.HPUPrecisionPlugin()}, "from `lightning_hpu.fabric`"),
        ({"plugins": MixedPrecision("bf16-mixed", "cuda")}, "another device"),
        ({"precision": "64-true"}, "no float64"),
        ({"strategy": HPUFSDPStrategy(gaudi_config=GaudiConfig(use_fused_adam=True))}, "Turn `use_fused_adam` off"),
        ({"strategy": SingleHPUStrategy(gaudi_config=GaudiConfig(use_hpu_graphs=True))}, "needs lazy mode"),
    ]:
        with pytest.raises(MisconfigurationException, match=message):
            Fabric(**options)


@pytest.mark.hpu
def test_a_switch_that_cannot_apply_is_refused():
    run = fabric(SingleHPUStrategy(gaudi_config=GaudiConfig(use_fused_adam=True, use_fused_clip_norm=True)))
    net = mlp()
    model, optimizer = run.setup(net, torch.optim.SGD(net.parameters()))
    for clipping, message in [({}, "Use AdamW"), ({"clip_val": 1}, "L2"), ({"max_norm": 1, "norm_type": 1}, "L2")]:
        with pytest.raises(MisconfigurationException, match=message):
            train(run, model, optimizer, **clipping)


@pytest.mark.hpu
def test_clipping_refuses_a_norm_that_is_not_finite():
    run = fabric()
    with pytest.raises(RuntimeError, match="error_if_nonfinite=False"):
        train(run, *run.setup(*model_and_optimizer()), [[torch.ones(1, 8), torch.full((1, 8), torch.nan)]], max_norm=1)


@pytest.mark.hpu(cards=3)
def test_one_card_is_the_module_that_was_named_without_launch():
    run = Fabric(devices=[2])
    with run.init_module():
        assert mlp()[0].weight.device == run.device
    assert [emulator.cards.is_busy(module) for module in range(2)] == [False, False]
    assert os.environ["HLS_MODULE_ID"] == "2"


@pytest.mark.hpu
def test_copies_wait_unless_the_switch_is_on(lazy):
    for non_blocking, expected in ((False, 13), (True, 0)):
        run = fabric(SingleHPUStrategy(gaudi_config=GaudiConfig(non_blocking_data_copy=non_blocking)))
        before = emulator.counts()
        moved = [*run.setup_dataloaders(loader()), [run.to_device(torch.ones(1))]]
        assert {batch[0].device for batch in moved} == {run.device}
        assert (emulator.counts() - before).blocking_uploads == expected
    assert next(iter(run.setup_dataloaders(loader(), move_to_device=False)))[0].is_cpu


def test_lightning_habanas_paths():
    for module, name in [
        ("accelerator", "HPUAccelerator"),
        ("plugins.fsdp_precision", "HPUFSDPPrecision"),
        ("plugins.io_plugin", "HPUCheckpointIO"),
        ("plugins.precision", "HPUPrecision"),
        ("strategies.ddp", "HPUDDPStrategy"),
        ("strategies.fsdp", "HPUFSDPStrategy"),
        ("strategies.parallel", "HPUParallelStrategy"),
        ("strategies.single", "SingleHPUStrategy"),
    ]:
        for path in (module, module.partition(".")[0]):
            assert getattr(importlib.import_module(f"lightning_hpu.fabric.{path}"), name) is getattr(
                lightning_hpu.fabric, name
            )


def test_the_example_starts_its_own_ranks_and_learns():
    output = python(ROOT / "examples" / "fabric_loop.py", env={"LIGHTNING_HPU_EMULATE": "2", "PT_HPU_LAZY_MODE": "1"})
    assert "2 x hpu" in output and float(output.split("accuracy")[-1].split()[0]) > 0.9


@pytest.mark.slow
def test_fabric_run():
    command = [Path(sys.executable).with_name("fabric"), "run", "--devices=2", f"--main-port={free_port()}"]
    Path("train.py").write_text(
        "import lightning as L, lightning_hpu\nfabric = L.Fabric()\n"
        "fabric.print(fabric.device, fabric.all_gather(fabric.global_rank).tolist())"
    )
    assert "hpu:0 [0, 1]" in finish(start(*command, "train.py", env={"LIGHTNING_HPU_EMULATE": "2"}))


@pytest.mark.slow
def test_a_rank_that_fails_after_launch_ends_the_job():
    Path("train.py").write_text(
        "import lightning as L, lightning_hpu\nfabric = L.Fabric()\nfabric.launch()\n"
        "1 / (1 - fabric.global_rank)\nfabric.barrier()"
    )
    output = python("train.py", env={"LIGHTNING_HPU_EMULATE": "2"}, expect_failure=True)
    assert "ZeroDivisionError" in output and "so the job ends" in output
