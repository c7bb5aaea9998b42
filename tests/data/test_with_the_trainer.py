import pytest
import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import LightningModule, callbacks, seed_everything

from lightning_hpu.data import StaticLoader
from tests import models


class Noting(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

    def training_step(self, batch):
        self.seen.append(batch.data.tolist())
        return batch.loss(self.weight * batch.data)

    def predict_step(self, batch):
        return batch.without_filler(batch.data)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def order(loader):
    return [batch.data.tolist() for batch in loader]


def test_the_order_follows_seed_everything_but_a_released_position_keeps_its_own(monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")  # so that it is restored
    seed_everything(5)
    loader = StaticLoader(range(12), 4, shuffle=True)
    released = {name: value for name, value in loader.state_dict().items() if name != "seed"} | {"batches": 1}
    assert order(loader) == order(StaticLoader(range(12), 4, shuffle=True, seed=5))
    loader.load_state_dict(released)
    assert order(loader) == order(StaticLoader(range(12), 4, shuffle=True, seed=0))[1:]


def test_an_accumulation_that_contradicts_the_trainer_is_refused():
    with pytest.raises(MisconfigurationException, match="Give both the same number"):
        models.trainer("cpu", accumulate_grad_batches=2).fit(Noting(), StaticLoader(range(8), 2))


def test_writers_get_the_indices_of_real_rows():
    written = {}

    class Writer(callbacks.BasePredictionWriter):
        def write_on_batch_end(self, trainer, module, prediction, indices, *_):
            written.update(zip(indices, prediction.tolist(), strict=True))

    loader = StaticLoader(range(10, 15), 2, lengths=[1, 3, 2, 5, 4])
    models.trainer("cpu", callbacks=Writer()).predict(Noting(), loader)
    assert written == dict(enumerate(range(10, 15)))


def test_overfitting_repeats_the_same_batches():
    model = Noting()
    models.trainer("cpu", overfit_batches=1, max_epochs=2).fit(model, StaticLoader(range(8), 2, shuffle=True))
    assert model.seen == [[0, 1], [0, 1]]
