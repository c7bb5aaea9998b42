"""Under ZeRO, mixed precision rounds the weights, but neither the batch nor the buffers."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lightning_hpu import GaudiConfig
from lightning_hpu.pytorch.strategies import HPUDeepSpeedStrategy
from tests.models import Regression, batches, loader, train_in_plain_pytorch
from tests.pytorch.sharding.models import assert_weights, run, sgd

LARGE = [999.0, 1001.0, 2023.5]


class Zoo(nn.Module):
    """Each kind of layer meets the float32 batch."""

    def __init__(self):
        super().__init__()
        self.flat = nn.ModuleList([nn.BatchNorm1d(8), nn.LayerNorm(8), nn.GroupNorm(2, 8), nn.RMSNorm(8)])
        self.flat.append(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 8), nn.LayerNorm(8)))
        self.rows = nn.ModuleList([nn.Conv1d(2, 2, 1), nn.InstanceNorm1d(2, affine=True, track_running_stats=True)])
        self.rows.append(nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True))
        self.recurrent, self.table, self.bilinear = (
            nn.GRU(4, 4, batch_first=True),
            nn.Embedding(2, 8),
            nn.Bilinear(8, 8, 8),
        )
        self.register_buffer("large", torch.tensor(LARGE))

    def forward(self, x):
        rows = x.view(-1, 2, 4)
        parts = [layer(x) for layer in self.flat] + [layer(rows).flatten(1) for layer in self.rows]
        parts += [self.recurrent(rows)[0].flatten(1), self.table((x[:, 0] > 0).long()), self.bilinear(x, x)]
        return sum(parts) / 4


class Built(Regression):
    def __init__(self):
        super().__init__(lambda: None, sgd)

    def configure_model(self):
        self.net = Zoo()

    def on_fit_start(self):
        self.net.load_state_dict({name: value for name, value in START.items() if name != "large"}, strict=False)

    def training_step(self, batch):
        self.seen = batch[2].tolist()
        return F.mse_loss(self.net(batch[0]), batch[1])


START = Regression(Zoo).net.state_dict()


@pytest.mark.hpu
def test_ordinary_layers_train_on_the_batch_as_it_is(lazy):
    expected = train_in_plain_pytorch(Regression(Zoo, sgd), count=2)
    data = loader([[*batch, torch.tensor(LARGE)] for batch in batches(2)])
    speed_up = {"use_hpu_graphs": True} if lazy else {"use_fused_rms_norm": True}
    for stage, precision, switches in (
        (1, "bf16-mixed", {"autocast_policy": "vendor"}),
        (2, "bf16-mixed", speed_up),
        (2, "16-mixed", {}),
        (3, "bf16-mixed", {}),
    ):
        strategy = HPUDeepSpeedStrategy(stage=stage, initial_scale_power=4, gaudi_config=GaudiConfig(**switches))
        runner = run(strategy, "fit", model := Built(), data, data, precision=precision)
        assert model.seen == model.net.large.tolist() == LARGE
        assert {parameter.element_size() for parameter in model.parameters()} == {2}
        assert "forward" not in vars(model.net.flat[0])
        assert_weights(runner, expected, atol=0.02)


@pytest.mark.hpu(lazy=True, env={"PT_HPU_AUTOLOAD": "0"})
def test_the_autocast_lists_apply():
    class Noting(Regression):
        def training_step(self, batch):
            self.seen = batch[0].tanh().dtype, self.net[0](batch[0]).dtype
            return self.loss(batch)

    strategy = HPUDeepSpeedStrategy(gaudi_config=GaudiConfig(autocast_bf16_ops=["tanh"], autocast_fp32_ops=["linear"]))
    run(strategy, "fit", model := Noting(), loader(batches(1)), precision="bf16-mixed")
    assert model.seen == (torch.bfloat16, torch.float32)
