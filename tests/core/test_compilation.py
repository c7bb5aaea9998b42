"""What the bridge compiles wrongly stays out of its graphs."""

import os

import pytest
import torch
import torch.distributed as dist
from torch import nn

from lightning_hpu import GaudiConfig, HPUFastDDPStrategy, SingleHPUStrategy
from tests.core.graph_records import record_graphs
from tests.models import Regression, assert_same_weights, batches, loader, mlp, train_in_plain_pytorch, trainer

pytestmark = pytest.mark.hpu

COMPILED = GaudiConfig(torch_compile=True)


class Predictor(Regression):
    def predict_step(self, batch):
        return self.net(batch[0]).cpu(), torch.is_inference_mode_enabled()


class Reduced(nn.Linear):
    def forward(self, x):
        with torch.autocast("hpu", enabled=False):
            dist.all_reduce(y := super().forward(x))
            return y.tanh()


@pytest.mark.hpu(ranks=2)
def test_an_all_reduce_of_a_large_batch():
    graphs, model = record_graphs(), Predictor(lambda: Reduced(8, 8))
    made = trainer(strategy=HPUFastDDPStrategy(gaudi_config=COMPILED), precision="bf16-mixed")
    ((actual, in_inference_mode),) = made.predict(model, loader(batches(1, size=128)))
    parts = [nn.Linear.forward(model.net, batches(1, 128, of_rank=rank)[0][0]) for rank in range(2)]
    torch.testing.assert_close(actual, sum(parts).tanh())
    assert len(graphs) == 2 and "all_reduce" not in "".join(graphs) and not in_inference_mode


def test_upsampling():
    def make():
        return Regression(
            lambda: mlp(nn.Unflatten(1, (1, 2, 4)), nn.Upsample(scale_factor=2), nn.Flatten(), nn.Linear(32, 8))
        )

    graphs, model, reference = record_graphs(), make(), make()
    trainer(strategy=SingleHPUStrategy(gaudi_config=COMPILED)).fit(model, loader())
    assert_same_weights(model, train_in_plain_pytorch(reference))
    assert len(graphs) == 2 and "interpolate" not in "".join(graphs)  # before it and after it
    assert not any(word in graph for graph in graphs for word in ("upsample", "index"))


@pytest.mark.hpu(env={"PT_HPU_DISABLE_pass_weight_permutation": "0"})
def test_the_bridges_faulty_passes_are_off_unless_the_user_has_chosen():
    trainer(strategy=SingleHPUStrategy(gaudi_config=COMPILED)).predict(Regression(), loader(batches(1)))
    assert {name: value for name, value in os.environ.items() if name.startswith("PT_HPU_DISABLE_pass_")} == {
        "PT_HPU_DISABLE_pass_weight_permutation": "0",
        "PT_HPU_DISABLE_pass_remove_unnecessary_bmm_view": "1",
        "PT_HPU_DISABLE_pass_batch_as_strided_groups": "1",
    }


def test_a_hook_that_is_added_later_runs():
    class Model(Regression):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 3:
                self.net[0].register_forward_hook(lambda module, inputs, output: output * 0.1)

    model, plain = Model(), Model()
    trainer(strategy=SingleHPUStrategy(gaudi_config=COMPILED)).fit(model, loader())
    train_in_plain_pytorch(plain, before_batch=lambda index, _: plain.on_train_batch_start(None, index))
    assert_same_weights(model, plain)
