"""`pytorch_lightning` and `lightning_fabric` are separate copies of Lightning. No test imports them in this process."""

import sys

import pytest
import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Trainer
from torch.nn import functional as F

import lightning_hpu
from tests import models
from tests.fabric import loops
from tests.processes import python


def regression(pl):
    class Regression(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = models.Regression().net

        def training_step(self, batch):
            loss = F.mse_loss(self.net(batch[0]), batch[1])
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=0.05, weight_decay=0.1)

    return Regression()


def test_we_do_not_import_them():
    assert not {"pytorch_lightning", "lightning_fabric"} & set(sys.modules)


@pytest.mark.hpu(ranks=2)
def test_its_trainer_equals_plain_pytorch_under_every_strategy(lazy):
    import pytorch_lightning as pl

    from lightning_hpu.pytorch_lightning import GaudiConfig, HPUFastDDPStrategy
    from lightning_hpu.pytorch_lightning.callbacks import ThroughputMeter

    expected = models.train_in_plain_pytorch(models.Regression(), ranks=2)
    switched = HPUFastDDPStrategy(gaudi_config=GaudiConfig(use_fused_adam=True, use_hpu_graphs=lazy))
    for strategy in ("auto", switched, "ddp", "deepspeed_stage_2" if lazy else "fsdp"):
        model, meter = regression(pl), ThroughputMeter(warmup_steps=1)
        options = {"max_epochs": 1, "use_distributed_sampler": False, "callbacks": meter, **models.QUIET}
        trainer = pl.Trainer(strategy=strategy, **options)
        trainer.fit(model, models.loader())
        assert trainer.strategy.root_device.type == "hpu" and meter.summary["samples_per_second"] > 0
        loops.assert_weights(model, expected, atol=loops.FUSED_EPS if strategy is switched else 1e-5)


@pytest.mark.hpu(ranks=2)
def test_its_fabric_equals_plain_pytorch(lazy):
    from lightning_fabric import Fabric

    for strategy in ("auto", "ddp", *(() if lazy else ["fsdp"])):
        run = Fabric(strategy=strategy)
        run.launch()
        model, optimizer = run.setup(*loops.model_and_optimizer())
        loops.train(run, model, optimizer, accumulate=2)
        assert run.device.type == "hpu"
        loops.assert_weights(model, loops.reference(2, accumulate=2)[0])


@pytest.mark.hpu(lazy=True)
def test_its_checkpoints_load():
    import pytorch_lightning as pl

    model, trainer = regression(pl), pl.Trainer(max_epochs=1, **models.QUIET)
    trainer.fit(model, models.loader())
    trainer.save_checkpoint("last.ckpt")
    loops.assert_weights(type(model).load_from_checkpoint("last.ckpt"), model)


@pytest.mark.hpu
def test_an_object_of_the_other_copy_is_refused_with_the_import_to_use():
    from lightning_hpu.lightning_fabric import SingleHPUStrategy as ForFabric  # first, so that this order is tried too

    # isort: split
    import lightning_fabric
    import pytorch_lightning as pl

    from lightning_hpu.callbacks import GaudiCheck
    from lightning_hpu.pytorch_lightning import SingleHPUStrategy

    assert SingleHPUStrategy is not lightning_hpu.SingleHPUStrategy
    assert lightning_fabric.Fabric(strategy=ForFabric()).device.type == "hpu"
    for make, options, home in [
        (pl.Trainer, {"strategy": lightning_hpu.SingleHPUStrategy()}, "pytorch_lightning"),
        (pl.Trainer, {"accelerator": lightning_hpu.HPUAccelerator()}, "pytorch_lightning"),
        (pl.Trainer, {"plugins": [lightning_hpu.HPUPrecisionPlugin()]}, "pytorch_lightning"),
        (Trainer, {"strategy": SingleHPUStrategy()}, "pytorch"),
        (lightning_fabric.Fabric, {"accelerator": lightning_hpu.HPUAccelerator()}, "lightning_fabric"),
    ]:
        with pytest.raises(MisconfigurationException, match=f"from `lightning_hpu.{home}`.$"):
            make(**options)
    with pytest.raises(MisconfigurationException, match=r"from `lightning_hpu\.pytorch_lightning\.callbacks`"):
        pl.Trainer(callbacks=GaudiCheck())


@pytest.mark.slow
def test_it_may_be_imported_before_us():
    code = "import pytorch_lightning as pl, lightning_fabric as f, lightning_hpu\n"
    code += "print(pl.Trainer().strategy.root_device, f.Fabric().device)"
    assert "hpu:0 hpu:0" in python("-c", code, env={"LIGHTNING_HPU_EMULATE": "1"})
