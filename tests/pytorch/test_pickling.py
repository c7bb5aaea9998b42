import pickle

import pytest
import torch

from lightning_hpu import GaudiConfig, HPUDDPStrategy, HPUFastDDPStrategy, SingleHPUStrategy
from tests.models import Regression, assert_same_weights, loader, trainer


class Picklable(Regression):
    def __init__(self):
        super().__init__()
        del self.make_optimizer

    def training_step(self, batch):
        return self.loss(batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.05)


def check_that_it_pickles(strategy_class, lazy):
    graphs = {"use_hpu_graphs": True} if lazy else {"torch_compile": True}
    for switches in (GaudiConfig(), GaudiConfig(use_fused_adam=True, use_fused_clip_norm=True, **graphs)):
        model, made = Picklable(), trainer(strategy=strategy_class(gaudi_config=switches), gradient_clip_val=1)
        made.fit(model, loader(), loader())
        copy = pickle.loads(pickle.dumps(made))
        assert (copy.global_step, copy.strategy.gaudi_config) == (6, switches)
        assert_same_weights(copy.lightning_module, model)


@pytest.mark.hpu
def test_a_fitted_trainer_of_one_card_pickles(lazy):
    check_that_it_pickles(SingleHPUStrategy, lazy)


@pytest.mark.hpu(ranks=2)
def test_a_fitted_trainer_of_several_cards_pickles(lazy):
    check_that_it_pickles(HPUFastDDPStrategy, lazy)
    check_that_it_pickles(HPUDDPStrategy, lazy)
    made = trainer(strategy="hpu_deepspeed_stage_2")
    made.fit(model := Picklable(), loader())
    assert_same_weights(pickle.loads(pickle.dumps(made)).lightning_module, model)
