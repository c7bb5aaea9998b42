"""The default clipping and step: PyTorch's results, in a few launches, with nothing compiled after the warm-up."""

import copy
import gc
import pickle
import random
import warnings
import weakref
from functools import partial
from itertools import pairwise

import pytest
import torch
from lightning import Fabric
from torch import nn, optim

from lightning_hpu._core import torch_internals
from lightning_hpu._core.parallel.shards import whole
from lightning_hpu._core.update import graphs, grouping
from lightning_hpu.emulator import counts
from tests.models import Regression, batches, loader, train_in_plain_pytorch, trainer

pytestmark = pytest.mark.hpu

OPTIMIZERS = [
    optim.AdamW,
    partial(optim.Adam, weight_decay=0.1, amsgrad=True, maximize=True),
    partial(optim.Adam, foreach=True),
    optim.SGD,
    partial(optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.1),
    partial(optim.SGD, momentum=0.5, dampening=0.3, maximize=True),
]


class Twins:
    """The same parameters and optimizer on the CPU and, through Fabric, on the card. They get the same gradients."""

    def __init__(self, make, shapes=((3, 2), (2,), ()), dtype=torch.float32, groups=1):
        torch.manual_seed(0)
        self.fabric = Fabric(accelerator="hpu", devices=1)
        self.host = nn.ParameterList(torch.randn(shape, dtype=dtype) for shape in shapes)
        self.card = copy.deepcopy(self.host)
        self.fabric.setup_module(self.card)
        self.expected, self.actual = (
            make([{"params": list(weights)[i::groups], "lr": 0.01 * (i + 1)} for i in range(groups)])
            for weights in (self.host, self.card)
        )
        self.wrapped = self.fabric.setup_optimizers(self.actual)

    def step(self, size=1.0, used=lambda index: True, clip=None):
        """Return what the card's clipping and step have cost."""
        for index, (on_host, on_card) in enumerate(zip(self.host, self.card, strict=True)):
            on_host.grad = torch.randn_like(on_host) * size if used(index) else None
            on_card.grad = None if on_host.grad is None else on_host.grad.to("hpu")
        before = counts()
        if clip:
            norm = self.fabric.strategy.clip_gradients_norm(self.card, self.actual, *clip, error_if_nonfinite=False)
        self.wrapped.step()
        cost = counts() - before
        if clip:
            torch.testing.assert_close(norm.cpu(), nn.utils.clip_grad_norm_(self.host, *clip), equal_nan=True)
        self.expected.step()
        return cost

    def assert_equal(self, **tolerances):
        compare = partial(torch.testing.assert_close, check_device=False, equal_nan=True, **tolerances)
        compare(list(self.card), list(self.host))
        actual, expected = self.actual.state_dict(), self.expected.state_dict()
        compare(actual["state"], expected["state"])
        assert actual["param_groups"] == expected["param_groups"]


@pytest.fixture(autouse=True)
def no_fallback():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*runs as PyTorch's loop")
        yield


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_weights_and_state_are_pytorchs_also_with_gradients_as_small_as_eps(dtype):
    for make in OPTIMIZERS:
        twins = Twins(make, dtype=dtype, groups=2)
        costs = [twins.step(size) for size in (1e-8, 1e-8, 1e-7, 1, 1)]
        twins.assert_equal(**{"rtol": 1e-5, "atol": 0} if dtype == torch.float32 else {"rtol": 0.02, "atol": 4e-3})
        assert {(cost.flushes, cost.compilations, cost.host_syncs) for cost in costs[1:]} == {(1, 0, 0)}, make


@pytest.mark.parametrize("make", [optim.AdamW, partial(optim.SGD, momentum=0.9)], ids=["AdamW", "SGD"])
def test_a_schedule_of_rates_and_momenta_compiles_nothing(make, lazy):
    twins = Twins(make)
    schedules = [optim.lr_scheduler.OneCycleLR(one, 0.1, total_steps=8) for one in (twins.actual, twins.expected)]
    costs = []
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*lr_scheduler.step")
        for step in range(7):
            costs.append(twins.step(clip=(1 / (step + 2), 2) if not lazy else None))
            for schedule in schedules:
                schedule.step()
    twins.assert_equal()
    assert {(cost.compilations, cost.host_syncs, cost.blocking_uploads) for cost in costs[2:]} == {(0, 0, 0)}


def test_a_group_for_each_of_200_parameters_takes_few_launches_and_little_tracing(monkeypatch):
    traced, stock = [], graphs._compile
    monkeypatch.setattr(graphs, "_compile", lambda *call: traced.append(call) or stock(*call))
    twins = Twins(optim.AdamW, [(4, 4), (4,), (4, 2), (2,)] * 49 + [(9, 4), (7,), (), (1,)], groups=200)
    costs = [twins.step(clip=(0.5, 2)) for _ in range(3)]
    twins.assert_equal()
    assert costs[2].flushes <= 12
    assert (costs[1].compilations, costs[2].compilations, costs[2].host_syncs) == (0, 0, 0)
    assert sum(len(plan) for formula, plan, _ in traced if formula.__name__ == "_update") <= 200 / 3


@pytest.mark.parametrize("order", [1, 2, 3.5, torch.inf, -torch.inf])
def test_clipping_by_any_norm_is_pytorchs_and_shows_nan(order):
    twins = Twins(optim.SGD, [(3,), (2, 2)] * 15)
    for size in (torch.nan, 1, 1e-3, torch.nan):
        twins.step(size, clip=(0.5, order))
        actual, expected = ([p.grad.cpu() for p in weights] for weights in (twins.card, twins.host))
        torch.testing.assert_close(actual, expected, equal_nan=True)


def test_parameters_without_a_gradient_are_left_alone_and_skipped_layers_end_compiling():
    twins, draws = Twins(optim.AdamW, [(2, 2), (2,)] * 5), random.Random(0)
    costs = []
    for _ in range(30):
        layers = {0} | {layer for layer in (1, 2, 3) if draws.random() < 0.6}  # the last never has a gradient
        costs.append(twins.step(used=lambda index, layers=layers: index // 2 in layers, clip=(1, 2)))
    twins.assert_equal()
    assert {(cost.compilations, cost.host_syncs) for cost in costs[15:]} == {(0, 0)}


def test_ever_new_sets_of_gradients_compile_ever_more_seldom(monkeypatch):
    traced, stock = [], graphs._compile
    monkeypatch.setattr(graphs, "_COMPILED_AT_ONCE", 1)
    monkeypatch.setattr(graphs, "_compile", lambda *call: traced.append(call) or stock(*call))
    twins = Twins(partial(optim.SGD, momentum=0.9, dampening=0.5), [(size + 1,) for size in range(20)])
    for step in range(20):
        twins.step(used=step.__eq__)
    twins.assert_equal()
    assert len(traced) == 5


def test_a_graph_keeps_no_tensor_and_a_second_run_traces_nothing(monkeypatch):
    Twins(optim.AdamW).step(clip=(1, 2))
    gc.collect()
    assert torch.hpu.memory_allocated() == 0
    monkeypatch.setattr(graphs, "_compile", None)
    twins = Twins(optim.AdamW)
    assert [twins.step(clip=(1, 2)).flushes for _ in range(2)][1] == 3
    twins.assert_equal()


def test_hooks_closures_and_new_groups_work_as_in_pytorch():
    twins, events = Twins(optim.AdamW), []
    twins.actual.register_step_pre_hook(lambda _, args, kwargs: events.append(("pre", len(args), *kwargs)))
    twins.actual.register_step_post_hook(lambda *_: events.append("post"))
    for optimizer, weights, device in ((twins.actual, twins.card, "hpu"), (twins.expected, twins.host, "cpu")):

        def closure(weights=weights, optimizer=optimizer):
            events.append("closure")
            optimizer.zero_grad()
            (loss := sum(weight.square().sum() for weight in weights)).backward()
            return loss

        with torch.no_grad(), torch.autocast(device, torch.bfloat16, enabled=device == "hpu"):
            assert optimizer.step(closure) > 0
        weights.append(torch.ones(2, device=device))
        optimizer.add_param_group({"params": [weights[-1]], "lr": torch.tensor(0.5)})
        optimizer.step(closure=closure)
    twins.assert_equal()
    assert events[:6] == [("pre", 2), "closure", "post", ("pre", 1, "closure"), "closure", "post"]


def test_a_checkpoint_goes_from_the_cpu_to_the_card_and_back():
    twins = Twins(optim.AdamW)
    twins.step(used=lambda index: index > 0)
    twins.step()
    states = copy.deepcopy([twins.expected.state_dict(), twins.actual.state_dict()])
    twins.actual.load_state_dict(states[0])
    twins.expected.load_state_dict(states[1])
    twins.step()
    twins.assert_equal()


def test_a_count_of_steps_that_is_reset_keeps_its_moments():
    twins = Twins(optim.AdamW)
    twins.step()
    for state in (*twins.actual.state.values(), *twins.expected.state.values()):
        state["step"].zero_()
    twins.step()
    twins.assert_equal()


def test_parameters_on_one_storage_get_both_their_updates():
    twins = Twins(optim.AdamW, [(3,), (3,), (2,)])
    for weights in (twins.host, twins.card):
        weights[1].data = weights[0].data
    twins.step()
    twins.assert_equal()


@pytest.mark.parametrize("fault", ["wrong", "raises"])
def test_a_faulty_graph_gives_way_to_the_loop_with_a_warning(fault, monkeypatch):
    stock = torch_internals.compile_backend("hpu_backend")

    def backend(graph, inputs, **options):
        if fault == "raises":
            raise RuntimeError("synStatus 26")
        compiled = stock(graph, inputs, **options)

        def slightly_off(*tensors):
            results = compiled(*tensors)
            for tensor in results or tensors[1:2]:
                tensor.mul_(1.01)
            return results

        return slightly_off

    monkeypatch.setattr(torch_internals, "compile_backend", lambda name: backend)
    twins = Twins(partial(optim.SGD, momentum=0.9, dampening=0.5))
    for optimizer in (twins.actual, twins.expected):
        optimizer.param_groups[0]["lr"] = 0.0  # as a warm-up starts
    with pytest.warns(UserWarning, match="runs as PyTorch's loop") as caught:
        twins.step(clip=(0.5, 2))
    assert [str(warning.message).partition(" runs")[0] for warning in caught] == [
        "Gradient clipping",
        "The step of SGD",
    ]
    for optimizer in (twins.actual, twins.expected):
        optimizer.param_groups[0]["lr"] = 0.1
    twins.step(clip=(0.5, 2))
    twins.assert_equal()


def test_the_users_own_choices_stay_and_fabric_does_not_keep_the_optimizer():
    assert Twins(partial(optim.AdamW, foreach=False)).step().flushes > 20
    twins, calls = Twins(optim.SGD), []
    wrapped = optim.SGD(twins.card.parameters())
    wrapped.step = lambda: calls.append("mine")
    twins.fabric.setup_optimizers(wrapped).step()
    assert calls == ["mine"]
    twins.step()
    fabric, reference = twins.fabric, weakref.ref(twins.actual)
    del twins
    gc.collect()
    assert reference() is None
    fabric.strategy.teardown()


class Deep(Regression):
    def __init__(self):
        super().__init__(lambda: nn.Sequential(*(part for _ in range(40) for part in (nn.Linear(8, 8), nn.Tanh()))))
        self.costs, self.readings = [], []

    def on_before_optimizer_step(self, optimizer):
        self.readings.append(counts())

    def on_train_batch_end(self, *_):
        self.costs.append(counts() - self.readings[-1])


@pytest.mark.hpu(ranks=2)
@pytest.mark.parametrize("strategy", ["hpu_fast_ddp", "hpu_ddp", "hpu_fsdp"])
def test_no_step_of_a_deep_model_compiles_on_several_cards(strategy):
    model, made = Deep(), trainer(strategy=strategy, gradient_clip_val=0.1)
    made.fit(model, loader(batches()))
    assert {(later - earlier).compilations for earlier, later in pairwise(model.readings[2:])} == {0}
    expected = list(train_in_plain_pytorch(Deep(), ranks=2, clip=0.1).parameters())
    torch.testing.assert_close([whole(p).cpu() for p in model.parameters()], expected, rtol=0, atol=1e-3)
    assert max(cost.flushes for cost in model.costs[2:]) <= (24 if strategy == "hpu_fsdp" else 12)
    assert "step" not in vars(made.optimizers[0])


def test_float16_is_unscaled_in_few_launches_and_its_trainer_pickles():
    model, made = Deep(), trainer(precision="16-mixed", gradient_clip_val=0.1)
    model.on_after_backward = lambda: model.readings.append(counts())
    model.on_before_optimizer_step = lambda optimizer: None
    made.fit(model, loader())
    assert all(cost.flushes <= 14 and (cost.compilations, cost.host_syncs) == (0, 1) for cost in model.costs[2:])
    assert pickle.loads(pickle.dumps(made.precision_plugin)).scaler.get_scale() == 2**16


def test_shares_hold_each_item_once_and_are_alike():
    draws = random.Random(0)
    for _ in range(200):
        kinds, most = [draws.randrange(5) for _ in range(draws.randrange(33, 90))], draws.randrange(1, 6)
        shares = grouping.shares(range(len(kinds)), kinds, 0, most)
        assert sorted(item for share in shares for item in share) == list(range(len(kinds)))
        assert len(shares) <= most + 1
        assert len({tuple(kinds[item] for item in share) for share in shares}) <= 2


@pytest.mark.hpu(ranks=2)
def test_fsdp_saves_the_moments_of_parameters_that_leave_a_rank_no_row():
    def make():
        return Regression(lambda: nn.Sequential(nn.Linear(8, 3), nn.Linear(3, 1), nn.Linear(1, 8)))

    made, plain = trainer(strategy="hpu_fsdp"), make()
    made.fit(make(), loader())
    made.save_checkpoint("run.ckpt")
    optimizer = plain.configure_optimizers()
    plain.configure_optimizers = lambda: optimizer
    train_in_plain_pytorch(plain, ranks=2)
    (saved,) = torch.load("run.ckpt")["optimizer_states"]
    torch.testing.assert_close(list(saved["state"].values()), list(optimizer.state_dict()["state"].values()))
