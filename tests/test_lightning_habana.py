"""Scripts written for lightning-habana 1.7, with `lightning_hpu` in their imports."""

import importlib
import sys

import pytest
import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, Trainer
from torch.nn.parallel import DistributedDataParallel

import lightning_hpu
from lightning_hpu.pytorch.accelerator import HPUAccelerator
from lightning_hpu.pytorch.plugins import HPUCheckpointIO, HPUPrecisionPlugin
from lightning_hpu.pytorch.strategies import HPUDDPStrategy, HPUParallelStrategy, SingleHPUStrategy
from tests.models import QUIET, Regression, assert_same_weights, loader, train_in_plain_pytorch, trainer

OLD_PATHS = """accelerator.HPUAccelerator strategies.single.SingleHPUStrategy strategies.parallel.HPUParallelStrategy
strategies.ddp.HPUDDPStrategy strategies.fsdp.HPUFSDPStrategy strategies.deepspeed.HPUDeepSpeedStrategy
plugins.precision.HPUPrecisionPlugin plugins.deepspeed_precision.HPUDeepSpeedPrecisionPlugin
plugins.fsdp_precision.HPUFSDPPrecision plugins.io_plugin.HPUCheckpointIO profiler.profiler.HPUProfiler
datamodule.datamodule.HPUDataModule"""


@pytest.mark.parametrize("path", OLD_PATHS.split())
def test_each_class_is_in_its_old_module_and_in_every_package_above(path):
    *parts, name = f"lightning_hpu.pytorch.{path}".split(".")
    modules = [importlib.import_module(".".join(parts[:end])) for end in range(1, len(parts) + 1)]
    (kind,) = {getattr(module, name) for module in modules}
    assert kind.__name__ == name


@pytest.mark.hpu(cards=0)
def test_hpu_available_is_worked_out_when_asked():
    assert (lightning_hpu.HPU_AVAILABLE, HPUAccelerator.get_device_name(), HPUAccelerator.is_lazy()) == (
        False,
        "",
        False,
    )
    assert "habana_frameworks" not in sys.modules
    lightning_hpu.emulate(1)
    assert (lightning_hpu.HPU_AVAILABLE, torch.hpu.is_initialized()) == (True, False)
    assert HPUAccelerator.get_device_name() == "GAUDI2"


@pytest.mark.hpu
def test_one_card_the_old_way():
    plugin = HPUPrecisionPlugin(precision="32", device="hpu")
    model = plugin.convert_modules(Regression(), replace_layers=False)
    options = {"accelerator": HPUAccelerator(), "strategy": SingleHPUStrategy(), "devices": 1, "max_epochs": 1}
    Trainer(plugins=[plugin, HPUCheckpointIO()], **options, **QUIET).fit(model, loader())
    assert_same_weights(model, train_in_plain_pytorch(Regression()))


@pytest.mark.hpu(ranks=2)
def test_the_old_parallel_strategies_are_real_ddp():
    class IsWrapped(Callback):
        def on_train_start(self, made, _):
            assert isinstance(made.strategy.model, DistributedDataParallel)

    cards = [torch.device("hpu")] * 2
    for strategy in (
        "hpu_parallel",
        HPUParallelStrategy(parallel_devices=cards, bucket_cap_mb=125, gradient_as_bucket_view=True, static_graph=True),
        HPUDDPStrategy(HPUAccelerator(), cards, process_group_backend="hccl"),
    ):
        accelerator = "auto" if getattr(strategy, "accelerator", None) else HPUAccelerator()
        trainer(accelerator, strategy=strategy, callbacks=IsWrapped()).fit(model := Regression(), loader())
        assert_same_weights(model, train_in_plain_pytorch(Regression(), ranks=2))


def test_what_is_not_offered_is_refused_by_name():
    with pytest.raises(NotImplementedError, match="media loader"):
        lightning_hpu.HPUDataModule(train_dir="images")
    with pytest.raises(MisconfigurationException, match="no `recipe`"):
        HPUPrecisionPlugin(precision="fp8").convert_modules(torch.nn.Linear(1, 1), recipe={"margin": 1})
