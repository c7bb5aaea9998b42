"""In lazy mode a move replaces the parameters. Users must not notice."""

import pytest
import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from torch import nn

from lightning_hpu.utilities import convert_parameters
from tests.models import Regression, assert_same_weights, batches, loader, mlp, train_in_plain_pytorch, trainer
from tests.processes import fork_ranks

pytestmark = pytest.mark.hpu(lazy=True)


def tied():
    net = mlp()
    net[2].weight = net[0].weight
    return net


class Tied(Regression):
    def __init__(self):
        super().__init__(tied, lambda parameters: torch.optim.SGD(parameters, 0.1))

    def test_step(self, batch):
        self.loss(batch)


@pytest.mark.hpu(cards=0)
@pytest.mark.parametrize("sharing", ["1", "0"])
@pytest.mark.parametrize("strategy", ["hpu_single", "hpu_fast_ddp", "hpu_ddp"])
def test_ties_survive_fit_test_fit(strategy, sharing):
    def job():
        model, reference = Tied(), Tied()
        for stage in ("fit", "test", "fit"):
            getattr(trainer(strategy=strategy), stage)(model, loader())
            assert model.net[0].weight is model.net[2].weight and model.net[0].weight.is_cpu
        assert_same_weights(model, train_in_plain_pytorch(train_in_plain_pytorch(reference, ranks), ranks))

    ranks = 1 if strategy == "hpu_single" else 2
    fork_ranks(job, ranks=ranks, lazy=True, env={"PT_HPU_WEIGHT_SHARING": sharing})


def test_hooks_attributes_and_an_optimizer_from_before_the_move_keep_working():
    def make():
        model = Tied()
        model.net[0].bias.register_hook(lambda gradient: gradient * 3)
        model.net[0].bias.is_special = True
        optimizer = model.configure_optimizers()
        model.make_optimizer = lambda _: optimizer
        return model

    model = make()
    for _ in range(2):
        trainer().fit(model, loader())
    assert model.net[0].bias.is_special
    reference = make()
    for _ in range(2):
        reference.zero_grad()
        train_in_plain_pytorch(reference)
    assert_same_weights(model, reference)


TRIPS = {
    "whole": lambda net: net.cpu().to("hpu"),
    "part": lambda net: net[0].cpu().to("hpu"),
    "type": lambda net: net[0].bfloat16().float(),
}


class Travelling(Regression):
    def __init__(self, trip):
        super().__init__()
        self.trip = trip

    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 5:  # the last step, so that a refusal cannot come late
            self.trip(self.net)


@pytest.mark.hpu(cards=0)
@pytest.mark.parametrize("strategy", ["hpu_single", "hpu_fast_ddp", "hpu_ddp"])
def test_a_trip_to_the_cpu_or_another_type_trains_on_or_is_refused(strategy, lazy):
    def job():
        for name, trip in TRIPS.items():
            model = Travelling(trip)
            is_replaced = lazy and name != "type"
            if is_replaced or strategy == "hpu_ddp":
                with pytest.raises(MisconfigurationException, match="was replaced" if is_replaced else "no longer av"):
                    trainer(strategy=strategy).fit(model, loader())
                continue
            trainer(strategy=strategy).fit(model, loader())
            plain = Travelling(trip if name == "type" else lambda _: None)
            train_in_plain_pytorch(plain, ranks, before_batch=lambda i, _, m=plain: m.on_train_batch_start(None, i))
            assert_same_weights(model, plain)

    ranks = 1 if strategy == "hpu_single" else 2
    fork_ranks(job, ranks=ranks, lazy=lazy)


@pytest.mark.hpu(lazy=True)
def test_a_trip_that_unties_a_weight_is_refused():
    model = Travelling(lambda net: net[0].to("cpu").to("hpu"))
    model.net[2].weight = model.net[0].weight
    with pytest.raises(MisconfigurationException, match=r"`weight` of a Linear is no longer tied"):
        trainer().fit(model, loader())


@pytest.mark.hpu
def test_fast_ddp_names_a_parameter_without_a_shape():
    with pytest.raises(MisconfigurationException, match=r"`net.weight` has no shape yet"):
        trainer(strategy="hpu_fast_ddp").fit(Regression(lambda: nn.LazyLinear(8)), loader())


def test_a_replaced_parameter_that_the_optimizer_is_given_trains_on():
    def replace(net, optimizer):
        net[0].bias = nn.Parameter(net[0].bias.detach() + 1)
        optimizer.add_param_group({"params": [net[0].bias]})

    model, plain = Travelling(lambda net: replace(net, model.optimizers().optimizer)), Regression()
    trainer().fit(model, loader())
    train_in_plain_pytorch(plain, before_batch=lambda index, optimizer: index == 5 and replace(plain.net, optimizer))
    assert_same_weights(model, plain)


def test_load_from_checkpoint():
    model, made = Regression(), trainer()
    made.fit(model, loader())
    made.save_checkpoint("model.ckpt")
    assert_same_weights(Regression.load_from_checkpoint("model.ckpt"), train_in_plain_pytorch(Regression()))


def test_converting_keeps_values_and_ties(lazy):
    net = tied()
    expected = {name: value.bfloat16() for name, value in net.state_dict().items()}
    convert_parameters(net, lambda values: values.bfloat16().to("hpu"))
    assert net[0].weight is net[2].weight and {p.device.type for p in net.parameters()} == {"hpu"}
    torch.testing.assert_close(dict(net.state_dict()), expected, check_device=False)


def test_a_layer_without_a_shape_is_refused_with_a_remedy_that_works():
    model = Regression(lambda: nn.LazyLinear(8))
    with pytest.raises(MisconfigurationException, match=r"`net.weight` has no shape yet.*once on the CPU"):
        trainer().fit(model, loader())
    model.net(batches()[0][0])
    trainer().fit(model, loader())
    assert len(model.losses) == 6
