"""Whatever Lightning saves and restores for CUDA's generator, it does for the card's."""

import pickle

import pytest
import torch
from lightning.fabric.strategies.launchers import multiprocessing as fabric_launcher
from lightning.pytorch.callbacks import LearningRateFinder
from lightning.pytorch.strategies.launchers import multiprocessing as trainer_launcher
from lightning.pytorch.utilities.seed import isolate_rng

from tests.models import Regression, loader, trainer


class Noisy(Regression):
    lr = 0.1

    def loss(self, batch, *_):
        return super().loss([batch[0] + torch.randn_like(batch[0]), batch[1]])

    def on_train_start(self):
        self.first_draw = torch.rand(4, device=self.device).tolist()


@pytest.mark.hpu
def test_the_sanity_check_and_the_search_for_a_rate_leave_the_generator_as_it_was(lazy):
    def first_draw(**options):
        trainer(**options).fit(model := Noisy(), loader(), loader())
        return model.first_draw

    finder = LearningRateFinder(num_training_steps=3, update_attr=False)
    assert first_draw() == first_draw(num_sanity_val_steps=2) == first_draw(callbacks=finder)


@pytest.mark.hpu
def test_the_state_is_saved_and_restored_without_taking_a_card():
    torch.manual_seed(1)
    with isolate_rng():
        torch.manual_seed(2)
    assert torch.hpu.initial_seed() == 1
    for launcher in (trainer_launcher, fabric_launcher):
        for_a_spawned_rank = pickle.dumps(launcher._GlobalStateSnapshot.capture())
        torch.manual_seed(2)
        pickle.loads(for_a_spawned_rank).restore()
        assert torch.hpu.initial_seed() == 1
    assert not torch.hpu.is_initialized()
