"""Ranks that are forked or spawned for one run, as in a notebook."""

import sys

import pytest
import torch
from lightning.fabric import Fabric
from lightning.fabric.utilities.exceptions import MisconfigurationException

from lightning_hpu.pytorch.strategies import HPUFastDDPStrategy
from tests import models
from tests.processes import python


class Sharding(models.Regression):
    def train_dataloader(self):
        return models.loader(models.batches(of_rank=self.global_rank))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def as_in_a_notebook():
    torch.cuda._is_in_bad_fork = lambda: False  # a kernel is no fork, unlike this process
    for name, module in list(sys.modules.items()):
        if name.startswith("lightning") and "_IS_INTERACTIVE" in vars(module):
            module._IS_INTERACTIVE = True


def check_fit(strategy, runs=1):
    model, reference = Sharding(make_optimizer=list), Sharding()
    for _ in range(runs):
        models.trainer(strategy=strategy, devices=2).fit(model)
    for _ in range(runs):
        models.train_in_plain_pytorch(reference, ranks=2)
    models.assert_same_weights(model, reference)


@pytest.mark.hpu(cards=2)
@pytest.mark.parametrize("strategy", ["auto", "hpu_ddp_notebook", "hpu_fsdp", "hpu_deepspeed_stage_3"])
def test_a_notebook_trains_on_several_cards_twice(strategy):
    as_in_a_notebook()
    check_fit(strategy, runs=2)


@pytest.mark.slow
def test_spawning():
    code = "from tests.pytorch.test_spawning import *; check_fit(HPUFastDDPStrategy(start_method='spawn'))"
    python("-c", code, env={"LIGHTNING_HPU_EMULATE": "2"})


@pytest.mark.hpu(cards=2)
def test_fabric_in_a_notebook():
    as_in_a_notebook()

    def add_ranks(fabric):
        return fabric.all_reduce(torch.tensor(fabric.global_rank + 1.0), reduce_op="sum").item()

    assert Fabric(accelerator="hpu", devices=2).launch(add_ranks) == 3


@pytest.mark.hpu(cards=2)
def test_a_process_that_holds_a_card_cannot_fork_ranks():
    torch.ones(1, device="hpu")
    with pytest.raises(MisconfigurationException, match="holds a card"):
        check_fit(HPUFastDDPStrategy(start_method="fork"))
