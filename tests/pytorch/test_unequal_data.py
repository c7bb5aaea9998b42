import itertools
import pickle
import warnings

import pytest
import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import callbacks

from lightning_hpu import emulator
from tests import models
from tests.conformance.bench import Stream


def stream(*counts):
    return models.loader(Stream(models.batches(counts[models.rank()])))


class Numbered(models.Regression):
    """Takes numbers for batches, and keeps them."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def training_step(self, number, batch_idx):
        self.seen.append(number)
        return self.net(torch.ones(1, 8, device=self.device)).sum()

    def configure_optimizers(self):
        self.planned_steps = self.trainer.estimated_stepping_batches
        return super().configure_optimizers()


class Resumable:
    def __init__(self, numbers):
        self.numbers, self.position = numbers, 0

    def __len__(self):
        return len(self.numbers)

    def __iter__(self):
        while self.position < len(self.numbers):
            self.position += 1
            yield self.numbers[self.position - 1]

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def fit_numbers(data, ckpt_path=None, **options):
    """Return the Trainer, and each step's numbers."""
    made, model = models.trainer(limit_val_batches=0, **options), Numbered()
    made.fit(model, data, ckpt_path=ckpt_path)
    torch.distributed.all_gather_object(of_ranks := [None, None], model.seen)
    return made, list(zip(*of_ranks, strict=True))


STEPS = [(0, 2), (1, 3), (5, 4), (7, 6), (9, 8)]


@pytest.mark.hpu(ranks=2)
def test_every_batch_is_trained_on_once_an_epoch():
    own = [range(2), range(2, 10)][models.rank()]
    for data in (models.loader(Stream(own)), models.loader(own)):
        made, steps = fit_numbers(data, max_epochs=2, accumulate_grad_batches=2)
        assert (steps, made.global_step) == (2 * STEPS, 6)
        assert made.train_dataloader.dataset is data.dataset
        assert fit_numbers(data, limit_train_batches=4)[1] == STEPS[:4]
    assert made.lightning_module.planned_steps == 6
    assert len(pickle.loads(pickle.dumps(made.train_dataloader))) == 5
    assert fit_numbers(data, limit_train_batches=0.6)[1] == STEPS[:3]
    endless = Stream([range(0), itertools.count()][models.rank()])
    assert fit_numbers(models.loader(endless), max_steps=3)[1] == [(1, 0), (3, 2), (5, 4)]

    for stop in (1, 3):  # before and after rank 0 has run out
        made, _ = fit_numbers(Resumable(own), max_steps=stop)
        made.save_checkpoint("stopped.ckpt")
        assert fit_numbers(Resumable(own), "stopped.ckpt", max_steps=5, max_epochs=-1)[1] == STEPS[stop:]


@pytest.mark.hpu(ranks=2)
def test_training_says_what_was_left_and_waits_for_no_card(lazy):
    waits = []
    counter = callbacks.LambdaCallback(on_train_batch_end=lambda *_: waits.append(emulator.counts().host_syncs))
    with warnings.catch_warnings(record=True) as caught:
        models.trainer(callbacks=counter).fit(models.Regression(), stream(4, 9))
    assert len(waits) == 6
    assert waits[1] == waits[-1]
    assert models.rank() or any("1 of its batches left out" in str(warning.message) for warning in caught)


@pytest.mark.hpu(ranks=2)
def test_fewer_training_batches_than_ranks_are_refused():
    for data in (stream(1, 0), models.loader(models.batches(models.rank()))):
        with pytest.raises(MisconfigurationException, match="2 ranks have 1 training batches"):
            models.trainer().fit(models.Regression(), data)
    torch.distributed.barrier()  # rank 0 holds the store


@pytest.mark.hpu(ranks=2)
def test_only_a_loop_with_unequal_data_is_changed():
    changed = []

    def look(trainer, *_):
        epochs = trainer.fit_loop.epoch_loop
        loops = (
            trainer.fit_loop,
            epochs,
            epochs.val_loop,
            trainer.validate_loop,
            trainer.test_loop,
            trainer.predict_loop,
        )
        changed[:] = [name for loop in loops for name in vars(loop) if callable(getattr(type(loop), name, None))]

    made = models.trainer(callbacks=callbacks.LambdaCallback(on_train_end=look, on_validation_end=look))
    made.fit(models.Regression(), data := models.loader(models.batches(1)), data)
    assert changed == ["_broadcast_sigterm_tensor"]
    assert made.train_dataloader is data

    model, batches = models.Regression(), models.batches(2, of_rank=0)
    expected = sum(model.loss(batch).item() for batch in batches) / 2
    (result,) = made.validate(model, models.loader([[], batches][models.rank()]), verbose=False)
    assert result["val_loss"] == pytest.approx(expected)
    assert len(changed) == 4
    look(made)
    assert not changed


@pytest.mark.hpu(ranks=2)
def test_a_collective_in_a_step_is_refused_once_a_rank_has_run_out():
    class Gathering(models.Regression):
        def validation_step(self, batch, batch_idx):
            self.all_gather(batch[0])

    with pytest.raises(MisconfigurationException, match="after one had run out"):
        models.trainer().validate(Gathering(), stream(2, 3))
    torch.distributed.barrier()  # rank 0 holds the store


@pytest.mark.skipif(not hasattr(callbacks, "WeightAveraging"), reason="It is new in Lightning 2.6.")
@pytest.mark.hpu(ranks=2)
def test_all_ranks_validate_the_same_averaged_buffers():
    class Comparing(models.Regression):
        def validation_step(self, batch, batch_idx):
            self.means = self.all_gather(self.net[1].running_mean).cpu()

    model = Comparing(lambda: models.mlp(torch.nn.BatchNorm1d(8)))
    models.trainer(callbacks=callbacks.EMAWeightAveraging(decay=0.5)).fit(model, models.loader(), models.loader())
    assert model.means[0].any()
    assert torch.equal(*model.means)
