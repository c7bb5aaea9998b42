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


@pytest.mark.hpu(ranks=2)
def test_training_says_what_was_left_and_waits_for_no_card(lazy):
    waits = []
    counter = callbacks.LambdaCallback(on_train_batch_end=lambda *_: waits.append(emulator.counts().host_syncs))
    with warnings.catch_warnings(record=True) as caught:
        models.trainer(callbacks=counter).fit(models.Regression(), stream(6, 9))
    assert len(waits) == 6
    assert waits[1] == waits[-1]
    assert models.rank() or any("3 on rank 1" in str(warning.message) for warning in caught)


@pytest.mark.hpu(ranks=2)
def test_a_rank_without_training_data_is_refused():
    with pytest.raises(MisconfigurationException, match="Rank 1 has no training batches"):
        models.trainer().fit(models.Regression(), stream(2, 0))
    torch.distributed.barrier()  # rank 0 holds the store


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
