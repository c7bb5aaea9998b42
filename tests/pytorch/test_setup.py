import io
import os
import sys
from contextlib import redirect_stdout

import pytest
import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import DeviceStatsMonitor
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision

from lightning_hpu import HPUAccelerator, HPUDDPStrategy, HPUFastDDPStrategy, HPUPrecisionPlugin, SingleHPUStrategy
from tests.models import QUIET, Regression, loader, rank, trainer
from tests.processes import fork_ranks, start


def install_bridge(folder, source):
    package = folder / "habana_frameworks" / "torch"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text(source)
    (package / "hpu.py").write_text("is_available = lambda: False\ndevice_count = lambda: 0")
    (package / "utils").mkdir()
    (package / "utils" / "internal.py").write_text("is_lazy = lambda: False")
    sys.path.insert(0, str(folder))


@pytest.mark.hpu(cards=0)
@pytest.mark.parametrize(
    ("bridge", "message"),
    [
        (None, "is not installed.*LIGHTNING_HPU_EMULATE"),
        ("raise OSError('libSynapse.so')", r"failed to import: OSError: libSynapse.so\n.*Reinstall"),
        ("", "finds no card.*hl-smi"),
    ],
)
def test_each_reason_for_having_no_card_has_its_message(bridge, message, tmp_path):
    if bridge is not None:
        install_bridge(tmp_path, bridge)
    with pytest.raises(MisconfigurationException, match=message):
        Trainer(accelerator="hpu")
    assert (HPUAccelerator.is_available(), HPUAccelerator.auto_device_count()) == (False, 0)


@pytest.mark.hpu(cards=0)
def test_auto_means_the_cpu_without_a_bridge_and_an_error_with_a_broken_one(tmp_path):
    assert Trainer(**QUIET).strategy.root_device.type == "cpu"
    install_bridge(tmp_path, "raise OSError('broken')")
    with pytest.raises(MisconfigurationException, match="failed to import"):
        Trainer()
    assert Trainer(accelerator="cpu", **QUIET).strategy.root_device.type == "cpu"


@pytest.mark.hpu(cards=4)
def test_the_strategy_follows_from_the_arguments_and_takes_no_card():
    cases = [
        ({"accelerator": "hpu", "devices": 1}, SingleHPUStrategy, 1),
        ({"accelerator": "hpu", "devices": "2"}, HPUFastDDPStrategy, 2),
        ({"accelerator": HPUAccelerator(), "devices": 1}, SingleHPUStrategy, 1),
        ({"accelerator": HPUAccelerator(), "devices": [1, 3]}, HPUFastDDPStrategy, 2),
        ({"accelerator": "hpu", "devices": "0,2,3"}, HPUFastDDPStrategy, 3),
        ({"accelerator": "hpu", "devices": 1, "num_nodes": 2}, HPUFastDDPStrategy, 1),
        ({}, HPUFastDDPStrategy, 4),
        ({"devices": -1, "strategy": "ddp"}, HPUDDPStrategy, 4),
        ({"strategy": "hpu_single"}, SingleHPUStrategy, 1),
    ]
    for options, strategy, devices in cases:
        made = Trainer(**options, **QUIET)
        assert (type(made.strategy), made.num_devices) == (strategy, devices)
        assert made.strategy.root_device == torch.device("hpu:0")
        assert isinstance(made.precision_plugin, HPUPrecisionPlugin)
    assert not torch.hpu.is_initialized()


@pytest.mark.hpu(cards=8, env={"HABANA_VISIBLE_MODULES": "2,5"})
def test_what_cannot_work_is_refused_early():
    cases = [
        ({"devices": 3}, "asks for 3 cards, but HABANA_VISIBLE_MODULES=2,5 allows 2"),
        ({"devices": [0]}, r"available ones are \[2, 5\]"),
        ({"devices": [2, 2]}, "distinct module ids"),
        ({"devices": -2}, "a number of cards"),
        ({"precision": "64-true"}, "no float64"),
        ({"precision": "16-true"}, "Choose one of"),
        ({"plugins": MixedPrecision("bf16-mixed", "cuda")}, "another device"),
        ({"strategy": "single_device"}, "cannot drive an HPU.*hpu_single"),
        ({"strategy": "hpu_single", "devices": 2}, "drives one card"),
        ({"strategy": "hpu_ddp", "accelerator": "cpu"}, "runs on Gaudi"),
    ]
    for options, message in cases:
        with pytest.raises(MisconfigurationException, match=message):
            Trainer(**({"accelerator": "hpu"} | options))


def module_after_fit(**options):
    trainer(**options).fit(Regression(), loader())
    return os.environ["HLS_MODULE_ID"]


@pytest.mark.parametrize(
    ("env", "devices", "modules"),
    [({"HABANA_VISIBLE_MODULES": "2,5"}, 2, ["2", "5"]), ({}, [6, 3], ["6", "3"])],
)
def test_each_rank_gets_its_own_card(env, devices, modules):
    assert fork_ranks(lambda: module_after_fit(devices=devices), ranks=2, cards=8, env=env) == modules


@pytest.mark.hpu(cards=8, ranks=2, env={"HLS_MODULE_ID": "5"})
def test_a_busy_card_gets_a_plain_message_and_no_substitute(monkeypatch):
    monkeypatch.setattr("lightning_hpu._core.cards._ACQUIRE_SECONDS", 1)
    torch.distributed.init_process_group("gloo")
    if rank() == 0:
        torch.hpu.init()
    torch.distributed.barrier()
    if rank() == 1:
        with pytest.raises(RuntimeError, match=r"Could not acquire Gaudi module 5.*hl-smi"):
            module_after_fit(devices=[5])
    torch.distributed.barrier()


@pytest.mark.hpu
@pytest.mark.slow
def test_a_card_that_is_about_to_come_free_is_waited_for():
    holding = "import time, torch, lightning_hpu; torch.hpu.init(); print('held', flush=True); time.sleep(1)"
    earlier_run = start(sys.executable, "-c", holding)
    assert "held\n" in iter(earlier_run.stdout.readline, "")
    with pytest.raises(RuntimeError, match="acquire failed"):
        torch.hpu.init()
    trainer().fit(model := Regression(), loader())
    assert (len(model.losses), earlier_run.wait()) == (6, 0)


@pytest.mark.hpu
def test_a_closed_pipe_raises_as_it_does_without_a_card():
    trainer().fit(Regression(), loader())
    reading, writing = os.pipe()
    os.close(reading)
    with pytest.raises(BrokenPipeError):
        os.write(writing, b"log")


@pytest.mark.hpu(cards=2)
def test_a_card_taken_before_the_trainer_cannot_be_changed():
    torch.ones(1, device="hpu")
    with pytest.raises(MisconfigurationException, match="already holds a card"):
        module_after_fit(devices=[1])


@pytest.mark.hpu
def test_device_stats_monitor_logs_the_cards_memory(tmp_path):
    logger = CSVLogger(tmp_path)
    trainer(callbacks=DeviceStatsMonitor(), logger=logger, log_every_n_steps=1).fit(Regression(), loader())
    assert "on_train_batch_end/MaxInUse" in (tmp_path / "lightning_logs/version_0/metrics.csv").read_text()


@pytest.mark.hpu(cards=2)
@pytest.mark.parametrize(
    "arguments",
    [
        ["--trainer.accelerator=hpu", "--trainer.strategy=hpu_fast_ddp"],
        [
            "--trainer.accelerator={class_path: lightning_hpu.HPUAccelerator}",
            "--trainer.strategy={class_path: lightning_hpu.HPUFastDDPStrategy}",
        ],
        ["--trainer.strategy=HPUFastDDPStrategy", "--trainer.strategy.gaudi_config={use_fused_adam: true}"],
        ["--trainer.strategy=HPUFastDDPStrategy", "--trainer.strategy.wire_dtype=torch.bfloat16"],
        ["--trainer.strategy=lightning_hpu.HPUDDPStrategy", "--trainer.strategy.find_unused_parameters=true"],
    ],
)
def test_lightning_cli_builds_the_same_trainer_from_its_own_config(arguments, tmp_path):
    def describe(*arguments):
        made = LightningCLI(BoringModel, args=[*arguments], run=False).trainer
        strategy = made.strategy
        wire = getattr(getattr(strategy, "_gradients", None), "_wire_dtype", None)
        return type(strategy), strategy.gaudi_config, wire, made.precision, strategy.root_device, made.num_devices

    sys.argv[1:] = []
    arguments = [*arguments, "--trainer.precision=bf16-mixed"]
    with redirect_stdout(io.StringIO()) as printed, pytest.raises(SystemExit):
        describe(*arguments, "--print_config")
    (tmp_path / "config.yaml").write_text(printed.getvalue())
    made = describe(*arguments)
    assert made == describe("--config=config.yaml")
    assert made[1].use_fused_adam == ("use_fused_adam" in arguments[1])
    assert made[3:] == ("bf16-mixed", torch.device("hpu:0"), 2)


@pytest.mark.hpu(lazy=True)
@pytest.mark.parametrize("manual", [False, True])
def test_graphs_end_after_backward_after_the_optimizer_and_around_evaluation(manual, monkeypatch):
    events = []

    class Model(Regression):
        def training_step(self, batch, batch_idx):
            events.append("forward")
            if not manual:
                return self.loss(batch)
            self.manual_backward(self.loss(batch))
            self.optimizers().step()

        def predict_step(self, batch):
            events.append("predict")

        def validation_step(self, batch):
            events.append("validate")

    class Record(Callback):
        def on_before_backward(self, trainer, module, loss):
            loss.register_hook(lambda _: events.append("backward"))

        def on_before_optimizer_step(self, *_):
            events.append("optimizer")

    monkeypatch.setattr("habana_frameworks.torch.core.mark_step", lambda: events.append("|"))
    model = Model()
    model.automatic_optimization = not manual
    made = trainer(callbacks=Record(), limit_train_batches=1, limit_val_batches=1, limit_predict_batches=1)
    made.fit(model, loader(), loader())
    made.predict(model, loader())
    assert [part.split() for part in " ".join(events).split("|") if part.strip()] == [
        ["forward", "backward"],
        ["optimizer"],
        ["validate"],
        ["predict"],
    ]
    assert events[-1] == "|"
