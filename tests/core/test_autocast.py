from pathlib import Path

import pytest
import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.nn import functional as F
from torchmetrics import R2Score

from lightning_hpu import GaudiConfig, SingleHPUStrategy
from tests.models import Regression, batches, loader, trainer
from tests.processes import fork_ranks

pytestmark = pytest.mark.hpu

PRODUCTS = {
    "linear": lambda x: F.linear(x, x[0]),
    "matmul": lambda x: x @ x,
    "einsum": lambda x: torch.einsum("bij,bjk->bik", x, x),
    "convolution": lambda x: F.conv1d(x, x),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x),
}
OTHERS = {
    "mul": lambda x: x * x * 3,
    "mean": lambda x: x.mean() + x.mean(0),
    "dot": lambda x: x.flatten().dot(x.flatten()),
    "softmax": lambda x: x.softmax(0) + x.log_softmax(0),
    "layer_norm": lambda x: F.layer_norm(x, [2]),
    "group_norm": lambda x: F.group_norm(x, 1),
    "batch_norm": lambda x: F.batch_norm(x, None, None, training=True),
    "instance_norm": F.instance_norm,
    "dropout": lambda x: F.dropout(x, 0.0) + F.dropout1d(x, 0.0),
    "leaky_relu": F.leaky_relu,
}


def lowered():
    x = torch.randn(2, 2, 2).to("hpu")
    with torch.autocast("hpu", torch.bfloat16):
        return {name for name, work in (PRODUCTS | OTHERS).items() if work(x).dtype == torch.bfloat16}


def test_only_products_round_float32_down(lazy):
    assert lowered() == PRODUCTS.keys()
    x = torch.randn(2, 2, 2)
    for work in OTHERS.values():
        with torch.autocast("hpu", torch.bfloat16):
            actual = work(x.to("hpu"))
        torch.testing.assert_close(actual.cpu(), work(x))


def test_operands_of_both_types_are_accepted_as_on_cuda():
    wide = torch.ones(3, device="hpu")
    short, index = wide.bfloat16(), torch.zeros(3, dtype=torch.long, device="hpu")
    with torch.autocast("hpu", torch.bfloat16):
        mixed = [F.layer_norm(wide, [3], short), wide.dot(short), F.prelu(short, wide[:1]), short.softmax(0)]
        mixed += [wide.scatter_add(0, index, short), wide.index_put((index,), short), torch.cross(wide, short, 0)]
        assert {x.dtype for x in mixed} == {torch.float32}
        assert {x.dtype for x in (short * 2, short.mean(), short.dot(short))} == {torch.bfloat16}


@pytest.mark.parametrize("compiled", [False, True])
def test_the_vendors_policy_holds_for_the_run_that_chooses_it(compiled):
    class Model(Regression):
        def predict_step(self, batch):
            return self.net(batch[0]).dtype

    for policy, dtype in (("safe", torch.float32), ("vendor", torch.bfloat16), ("safe", torch.float32)):
        strategy = SingleHPUStrategy(gaudi_config=GaudiConfig(autocast_policy=policy, torch_compile=compiled))
        made = trainer(strategy=strategy, precision="bf16-mixed")
        assert made.predict(Model(lambda: nn.LayerNorm(8)), loader(batches(1))) == [dtype]
        assert lowered() == PRODUCTS.keys()


@pytest.mark.hpu(cards=0)
def test_the_users_lists_stand():
    def mean_of_short():
        with torch.autocast("hpu", torch.bfloat16):
            return torch.ones(2, device="hpu").bfloat16().mean().dtype, lowered()

    Path("ops").write_text("mean\n")
    assert fork_ranks(lowered, env={"PT_HPU_AUTOCAST_LOWER_PRECISION_OPS_LIST": "ops"}) == [{"mean"}]
    assert fork_ranks(mean_of_short, env={"PT_HPU_AUTOCAST_FP32_OPS_LIST": "ops"}) == [(torch.float32, set(PRODUCTS))]


def test_a_metric_of_float32_data_is_exact():
    class Model(LightningModule):
        def __init__(self):
            super().__init__()
            self.r2 = R2Score()

        def validation_step(self, batch):
            self.r2.update(*batch)
            self.log("r2", self.r2)

    torch.manual_seed(0)
    target = torch.randn(64) + 20
    guess = target + torch.randn(64) / 2
    (scores,) = trainer(precision="bf16-mixed").validate(Model(), loader([[guess, target]]), verbose=False)
    assert scores["r2"] == pytest.approx(1 - float((guess - target).square().mean() / target.var(False)), abs=1e-4)


class Float32Product(nn.Linear):
    def forward(self, x):
        with torch.autocast(x.device.type, enabled=False):
            return super().forward(x)


@pytest.mark.parametrize(
    "switches", [{}, {"autocast_policy": "vendor"}, {"torch_compile": True}], ids=["safe", "vendor", "compiled"]
)
@pytest.mark.parametrize("manual", [False, True], ids=["automatic", "manual"])
def test_no_backward_pass_runs_under_autocast(manual, switches):
    class Model(Regression):
        def training_step(self, batch):
            return self.manual_backward(self.loss(batch)) if manual else self.loss(batch)

        def on_after_backward(self):
            self.gradient = self.net.weight.grad.cpu()

    model, reference = (Model(lambda: Float32Product(8, 8)) for _ in range(2))
    model.automatic_optimization = not manual
    strategy = SingleHPUStrategy(gaudi_config=GaudiConfig(**switches))
    trainer(strategy=strategy, precision="bf16-mixed").fit(model, loader(batches(1)))
    reference.loss(batches(1)[0]).backward()
    torch.testing.assert_close(model.gradient, reference.net.weight.grad)
