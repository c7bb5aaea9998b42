import pytest
import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from torch import nn
from torch._dynamo.utils import counters
from torch.optim import SGD, Adam, AdamW

from lightning_hpu import GaudiConfig, HPUDDPStrategy, HPUFastDDPStrategy, SingleHPUStrategy
from lightning_hpu.emulator import counts
from tests.models import Regression, assert_same_weights, loader, mlp, train_in_plain_pytorch, trainer

pytestmark = pytest.mark.hpu

EITHER_MODE = ("pipelining_fwd_bwd", "non_blocking_data_copy", "use_fused_adam", "use_fused_clip_norm")


def single(**switches):
    return SingleHPUStrategy(gaudi_config=GaudiConfig(**switches))


def spent_in_last_steps(model, **options):
    readings = []
    model.on_train_batch_end = lambda *_: readings.append(counts())
    trainer(**options).fit(model, loader())
    return readings[5] - readings[3]


@pytest.mark.hpu(ranks=2)
@pytest.mark.parametrize("strategy", [HPUFastDDPStrategy, HPUDDPStrategy])
def test_all_switches_together_on_two_cards_give_plain_pytorchs_weights(strategy, lazy):
    config = GaudiConfig(**dict.fromkeys(EITHER_MODE, True), use_hpu_graphs=lazy, torch_compile=not lazy)
    model = Regression()
    trainer(strategy=strategy(gaudi_config=config), accumulate_grad_batches=2, gradient_clip_val=0.2).fit(
        model, loader()
    )
    assert_same_weights(model, train_in_plain_pytorch(Regression(), ranks=2, accumulate=2, clip=0.2), atol=2e-4)


@pytest.mark.hpu(lazy=True)
def test_pipelining_launches_the_forward_pass_on_its_own():
    plain, pipelined = (
        spent_in_last_steps(Regression(), strategy=single(pipelining_fwd_bwd=on)) for on in (False, True)
    )
    assert (plain.flushes, pipelined.flushes) == (4, 6)


def test_only_the_switch_makes_batch_copies_non_blocking(lazy):
    spent = [spent_in_last_steps(Regression(), strategy=single(non_blocking_data_copy=on)) for on in (False, True)]
    assert [each.blocking_uploads for each in spent] == [4, 0]


def test_a_batch_of_any_make_reaches_the_card_and_the_users_hook_decides():
    class Pair:
        def __init__(self, x):
            self.x = x

        def to(self, device):
            self.x = self.x.to(device)  # and returns nothing, which Lightning accepts

    class Model(Regression):
        def predict_step(self, batch):
            (tensor,), pair, encoding, name = batch["tensors"], batch["pair"], batch["encoding"], batch["name"]
            return [each.device.type for each in (tensor, pair.x, encoding["ids"])], name

    class Choosy(Model):
        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            return {**batch, "tensors": [batch["tensors"][0].to(device)]}

    class Encoding(dict):
        def to(self, device):
            return Encoding({key: value.to(device) for key, value in self.items()})

    for model, expected in ((Model(), ["hpu"] * 3), (Choosy(), ["hpu", "cpu", "cpu"])):
        x = torch.ones(1)
        batch = {"tensors": [x], "pair": Pair(x), "encoding": Encoding(ids=x), "name": "a"}
        assert trainer().predict(model, iter([batch])) == [(expected, "a")]


def test_fused_adamw_keeps_the_users_groups_scheduler_and_late_parameters(lazy, monkeypatch, recwarn):
    class Model(Regression):
        def configure_optimizers(self):
            late = {"params": self.net[0].parameters(), "weight_decay": 0.5, "betas": (0.8, 0.9)}
            optimizer = AdamW([late, {"params": self.net[2].parameters()}], lr=0.05)
            self.scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
            if self._trainer is None:
                return optimizer
            return [optimizer], [{"scheduler": self.scheduler, "interval": "step"}]

        def on_train_batch_start(self, batch, batch_idx):
            self.net[0].bias.requires_grad_(batch_idx >= 3)

    def before_batch(index, optimizer):
        reference.on_train_batch_start(None, index)
        reference.scheduler.step() if index else None

    from habana_frameworks.torch.hpex.optimizers import FusedAdamW

    steps, stock = [], FusedAdamW._update
    monkeypatch.setattr(FusedAdamW, "_update", lambda *arguments: steps.append(stock(*arguments)))
    model, reference = Model(), Model()
    assert spent_in_last_steps(model, strategy=single(use_fused_adam=True)).compilations == 0
    assert len(steps) == 3 * 2 + 3 * 3
    assert not [warning for warning in recwarn if "optimizer.step" in str(warning.message)]
    assert_same_weights(model, train_in_plain_pytorch(reference, before_batch=before_batch), atol=1e-4)


@pytest.mark.parametrize(
    ("make_optimizer", "message"),
    [
        (SGD, r"are \['SGD'\]"),
        (lambda p: AdamW(p, amsgrad=True), "no amsgrad"),
        (lambda p: Adam(p, weight_decay=0.1), "coupled weight_decay"),
    ],
)
def test_fused_adamw_refuses_another_algorithm(make_optimizer, message):
    with pytest.raises(MisconfigurationException, match=message):
        trainer(strategy=single(use_fused_adam=True)).fit(Regression(mlp, make_optimizer), loader())


def test_fused_clipping_equals_pytorchs(lazy, monkeypatch):
    def make():
        return Regression(mlp, lambda p: SGD(p, lr=1))

    model, reference = make(), train_in_plain_pytorch(make(), clip=0.1)
    monkeypatch.delattr(nn.utils, "clip_grad_norm_")
    trainer(strategy=single(use_fused_clip_norm=True), gradient_clip_val=0.1).fit(model, loader())
    assert_same_weights(model, reference)


def test_repeated_blocks_compile_once():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = mlp()

        def forward(self, x):
            return x + self.inner(x)

    def make():
        blocks = nn.Sequential(*(Block() for _ in range(12)))
        return Regression(lambda: nn.Sequential(nn.Linear(8, 8), blocks, nn.LayerNorm(8)), lambda p: SGD(p, lr=0.1))

    model = make()
    reference = make()
    reference.load_state_dict(model.state_dict())
    assert spent_in_last_steps(model, strategy=single(torch_compile=True)).compilations == 0
    assert counters["stats"]["unique_graphs"] == 3
    assert_same_weights(model, train_in_plain_pytorch(reference))


def test_a_switch_of_the_other_mode_fails_at_set_up(lazy):
    with pytest.raises(MisconfigurationException, match=f"Start with PT_HPU_LAZY_MODE={int(not lazy)}"):
        trainer(strategy=single(use_hpu_graphs=not lazy, torch_compile=lazy))
    with pytest.raises(MisconfigurationException, match="Turn one of them off"):
        trainer(strategy=single(use_hpu_graphs=True, torch_compile=True))
