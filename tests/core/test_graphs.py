"""HPU graphs must change nothing but how often the model's Python runs."""

import copy
import functools
import gc
import random
import warnings
from collections import Counter, deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torchmetrics import MeanSquaredError
from transformers import BertConfig, BertForMaskedLM, BertForPreTraining, LlamaConfig, LlamaForCausalLM

from lightning_hpu import GaudiConfig, SingleHPUStrategy
from lightning_hpu._core.graphs import GraphCache
from lightning_hpu._core.graphs.host_draws import _reachable_objects
from tests.models import Regression, assert_same_weights, batches, loader, mlp, trainer

pytestmark = pytest.mark.hpu(lazy=True)

python_calls = Counter()


def count(training):
    """A `forward` that named the counter itself would be seen to change it."""
    python_calls[training] += 1


class Net(nn.Module):
    """Counts, outside itself, how often its Python runs."""

    def __init__(self):
        super().__init__()
        self.first, self.second = mlp(nn.BatchNorm1d(8), nn.Dropout(0.3)), mlp()

    def forward(self, x):
        count(self.training)
        return self.body(x)

    def body(self, x):
        return self.second(self.first(x))


def graphed(use=True, **switches):
    return SingleHPUStrategy(gaudi_config=GaudiConfig(use_hpu_graphs=use, **switches))


def fit_both_ways(make_model, data=None, use=True, **options):
    """Check that graphs change neither losses, metrics nor weights. Return the graphed model and our warnings."""
    runs = []
    for setting in (False, use):
        python_calls.clear()
        model, made = make_model(), trainer(strategy=graphed(setting), **options)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            made.fit(model, loader(data or batches(12)), loader((data or batches(12))[:3]))
        runs.append((model.losses, made.callback_metrics, model.state_dict()))
    torch.testing.assert_close(*runs, atol=1e-6, rtol=1e-5)
    return model, [str(warning.message) for warning in caught if "HPU graph" in str(warning.message)]


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("accumulate", [1, 3])
def test_training_with_dropout_accumulation_metrics_and_validation_in_between(accumulate, precision):
    class Model(Regression):
        def __init__(self):
            super().__init__(Net)
            self.errors = nn.ModuleList([MeanSquaredError(), MeanSquaredError()])

        def loss(self, batch, *_):
            output = self.net(batch[0])
            self.errors[self.training](output, batch[1])
            self.log(f"error_{self.training}", self.errors[self.training], on_epoch=True)
            return F.mse_loss(output, batch[1])

    options = {"accumulate_grad_batches": accumulate, "val_check_interval": 4, "precision": precision}
    assert fit_both_ways(Model, **options)[1] == []
    assert python_calls == {True: 2, False: 2}  # a trial and a capture each


@pytest.mark.parametrize(("use", "calls"), [("training", {True: 2, False: 3}), ("inference", {True: 12, False: 2})])
def test_graphs_for_one_side_only(use, calls):
    fit_both_ways(lambda: Regression(Net), use=use)
    assert python_calls == calls


def test_kept_outputs_and_inputs_survive_later_replays():
    class Keeper(Regression):
        def predict_step(self, batch):
            self.losses.append((batch[0], self.net(batch[0])))

    model = Keeper()
    trainer(strategy=graphed()).predict(model, loader())
    with torch.no_grad():
        torch.testing.assert_close(model.losses, [(x, model.net(x)) for x, _ in batches()], check_device=False)


def test_a_module_called_twice_before_backward():
    class Siamese(Regression):
        def loss(self, batch, *_):
            return F.mse_loss(self.net(batch[0]), self.net(batch[1]).flip(0))

    fit_both_ways(lambda: Siamese(Net))
    assert python_calls[True] == 3


def test_settings_changed_from_outside_and_unfreezing_take_effect():
    class Model(Regression):
        def on_train_batch_start(self, batch, batch_idx):
            self.net.first[2].p = 0.1 if batch_idx < 4 else 0.6
            self.net.second.requires_grad_(batch_idx >= 8)

    fit_both_ways(lambda: Model(Net))
    assert python_calls[True] == 6


def remember(net, x):
    net.previous = (x + getattr(net, "previous", 0)).detach()
    return net.previous


UNFIT = {
    "reads a value": lambda net, x: net.first(x) if x.sum() > 0 else -x,
    "depends on values": lambda net, x: x + x[x > 0].sum(),
    "random numbers on the host": lambda net, x: x if torch.rand([]) < 0.5 else -x,
    "runs `renorm` on the CPU": lambda net, x: x.renorm(2, 0, 1.0),
    "its own attributes": remember,
    "an input in place": lambda net, x: x.relu_(),
    "gradient checkpointing": lambda net, x: checkpoint(net.first[2:].__call__, net.second(x), use_reentrant=False),
}


@pytest.mark.parametrize("reason", UNFIT)
def test_a_module_that_a_replay_would_get_wrong_runs_as_python_and_says_so(reason):
    class Unfit(Net):
        def body(self, x):
            return self.second(UNFIT[reason](self, x))

    _, messages = fit_both_ways(lambda: Regression(Unfit))
    assert "`net`" in messages[0]
    assert reason in messages[0]
    assert python_calls[True] == 12


GLOBAL_GENERATORS = random.Random(), np.random.RandomState()  # made before the tests' `gc.freeze`


@pytest.mark.parametrize("is_frozen", [False, True])
def test_draws_on_the_host_go_on_wherever_their_generator_is_kept(is_frozen, monkeypatch):
    monkeypatch.setattr("lightning_hpu._core.graphs.host_draws._reachable_objects", _reachable_objects)  # see conftest
    if not is_frozen:
        gc.unfreeze()

    class Scaled(nn.Linear):
        def __init__(self, draw, **attributes):
            super().__init__(8, 8)
            vars(self).update(attributes, draw=draw)

        def forward(self, x):
            return super().forward(x) * (1 + self.draw(self) / 4)

    def make_net():
        for seed in (random.seed, np.random.seed, *(generator.seed for generator in GLOBAL_GENERATORS)):
            seed(0)
        enclosed, made_late = np.random.default_rng(1), functools.cache(lambda: np.random.default_rng(2))
        return nn.Sequential(
            Scaled(lambda self: self.own.random(), own=random.Random(3)),
            Scaled(lambda self: self.all["a"][0].random(), all={"a": [np.random.default_rng(4)]}),
            Scaled(lambda self: self.helper.own.randn(), helper=SimpleNamespace(own=np.random.RandomState(5))),
            Scaled(lambda self: torch.rand([], generator=self.own).item(), own=torch.Generator().manual_seed(6)),
            Scaled(lambda _: enclosed.random()),
            Scaled(lambda _: made_late().random()),
            Scaled(lambda _: GLOBAL_GENERATORS[0].random()),
            Scaled(lambda _: GLOBAL_GENERATORS[1].randn()),
            Scaled(lambda _: random.random()),
            Scaled(lambda _: np.random.rand()),
            Net(),
        )

    _, messages = fit_both_ways(lambda: Regression(make_net))
    assert messages and all("random numbers on the host" in message for message in messages)
    assert python_calls[True] == 3  # its neighbours are rejected, and it is not


def test_generators_without_a_lasting_state_are_noticed():
    class Noisy(Net):
        def body(self, x):
            return self.second(x) * draw()

    for make in (random.SystemRandom, np.random.default_rng):
        draw = lambda make=make: make().random()  # noqa: E731
        python_calls.clear()
        with pytest.warns(UserWarning, match="`net` draws random numbers on the host"):
            trainer(strategy=graphed(), limit_val_batches=0).fit(Regression(Noisy), loader())
        assert python_calls[True] == 6


def test_a_backward_pass_that_falls_back_to_the_cpu_is_not_captured():
    class Unfolding(Net):
        def body(self, x):
            return self.second(self.first(x).unfold(1, 8, 1)[:, 0])

    (message,) = fit_both_ways(lambda: Regression(Unfolding))[1]
    assert "`net` runs `aten::unfold_backward` on the CPU in its backward pass" in message


@pytest.mark.parametrize(("steps", "calls", "warnings"), [({5}, 4, 0), (range(12), 12, 1)], ids=["once", "always"])
def test_weights_that_are_replaced_through_data(steps, calls, warnings):
    class Model(Regression):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx in steps:
                weight = self.net.second[0].weight
                weight.data = weight.data * 0.5

    messages = fit_both_ways(lambda: Model(Net))[1]
    assert python_calls[True] == calls
    assert sum("`net` keeps getting new tensors" in message for message in messages) == warnings


def test_hooks_keep_firing():
    def make():
        model = Regression(Net)
        model.net.first[0].register_forward_hook(lambda *_: python_calls.update(["hook"]))
        return model

    assert "has hooks" in fit_both_ways(make)[1][0]
    assert python_calls["hook"] == 15


def test_fifty_shapes_with_a_limit_of_four_graphs(monkeypatch):
    captures, stock = [], torch.hpu.HPUGraph.capture_begin
    monkeypatch.setattr(torch.hpu.HPUGraph, "capture_begin", lambda graph: (captures.append(graph), stock(graph)))
    model, data = Regression(), [batches(1, size)[0] for size in range(1, 51)] * 3
    with pytest.warns(UserWarning, match="All 4 HPU graphs are taken"):
        outputs = trainer(strategy=graphed(max_hpu_graphs=4)).predict(model, loader(data))
    assert len(captures) == 4
    torch.testing.assert_close(outputs, [model.net(x).detach() for x, _ in data])


def test_a_gradient_penalty_is_refused_rather_than_dropped():
    class Penalised(Regression):
        def loss(self, batch, *_):
            x = batch[0].requires_grad_()
            return torch.autograd.grad(self.net(x).sum(), x, create_graph=True)[0].norm()

    with pytest.raises(RuntimeError, match="differentiate twice"):
        trainer(strategy=graphed()).fit(Penalised(), loader())


def test_a_copy_made_during_training_has_its_own_weights():
    class Averaged(Regression):
        def on_train_epoch_end(self):
            twin, x = copy.deepcopy(self.net), torch.ones(4, 8, device=self.device)
            nn.init.zeros_(twin[-1].weight), nn.init.zeros_(twin[-1].bias)
            assert not twin(x).any()

    fit_both_ways(Averaged)


TINY = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}


@pytest.mark.parametrize(
    ("make", "masked", "whole"),
    [
        (lambda: BertForMaskedLM(BertConfig(**TINY)), False, True),
        (lambda: BertForMaskedLM(BertConfig(**TINY)), True, False),  # looks whether the mask can be skipped
        (lambda: BertForPreTraining(BertConfig(**TINY)), False, True),  # one head gets no gradient
        (lambda: LlamaForCausalLM(LlamaConfig(**TINY)), True, False),
    ],
)
def test_hugging_face_keyword_inputs_and_outputs(make, masked, whole):
    class Model(Regression):
        def configure_optimizers(self):
            """Adam would magnify the last digit of a gradient near zero, which depends on the order of a sum."""
            return torch.optim.SGD(self.parameters(), lr=0.5, weight_decay=0.1)

        def loss(self, batch, *_):
            output = self.net(**batch)
            logits = output.logits if "logits" in output else output.prediction_logits
            return F.cross_entropy(logits.transpose(1, 2), batch["input_ids"])

    data = [{"input_ids": ids} for ids in torch.randint(50, (8, 2, 8), generator=torch.Generator().manual_seed(0))]
    for index, batch in enumerate(data if masked else []):
        batch["attention_mask"] = (torch.arange(8) < (8 if index < 4 else 5)).expand(2, 8).long()
    model, messages = fit_both_ways(lambda: Model(make), data)
    assert (messages == []) == whole
    if hasattr(model.net, "cls") and hasattr(model.net.cls, "seq_relationship"):
        assert_same_weights(model.net.cls.seq_relationship, Model(make).net.cls.seq_relationship, atol=0)


temperature = 1.0


class Annealed(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.table, self.steps, self.scale = {"factor": 1.0}, [1.0], torch.tensor(1.0)
        self.config = SimpleNamespace(inner=SimpleNamespace(factor=1.0))

    def forward(self, x):
        factor = self.table["factor"] * self.steps[0] * self.config.inner.factor * temperature
        return super().forward(x) * factor * self.scale


def test_a_setting_that_changes_between_replays_takes_effect():
    changes = {
        3: lambda net: net.table.update(factor=0.5),
        6: lambda net: net.steps.__setitem__(0, 0.5),
        9: lambda net: setattr(net.config.inner, "factor", 0.5),
        12: lambda net: net.scale.fill_(0.5),
        15: lambda net: globals().update(temperature=0.5),
        0: lambda net: globals().update(temperature=1.0),
    }

    class Model(Regression):
        def on_train_batch_start(self, batch, batch_idx):
            changes.get(batch_idx, id)(self.net)

    _, said = fit_both_ways(lambda: Model(Annealed), batches(18))
    assert not said


def test_class_attributes_arrays_and_objects_count_as_settings():
    class Schedule:
        factor = 1.0

        def __call__(self):
            return self.factor

    class Scaled(nn.Linear):
        scale = 1.0

        def forward(self, x):
            return self.act(super().forward(x)) * self.scale * float(self.array[0]) * self.schedule() * SHARED.factor

    net = Scaled(8, 8)
    net.array, net.schedule, net.act = np.ones(2), Schedule(), nn.Tanh()
    changes = [
        lambda: setattr(Scaled, "scale", 2.0),
        lambda: net.array.fill(2),
        lambda: setattr(net.schedule, "factor", 2.0),
        lambda: setattr(SHARED, "factor", 2.0),
        lambda: setattr(net, "act", nn.Sigmoid()),
    ]
    cache, x = GraphCache(net.to("hpu"), training=False, inference=True, limit=8), torch.ones(4, 8, device="hpu")
    for change in changes:
        with torch.no_grad():
            net(x), net(x)
            change()
            torch.testing.assert_close(net(x).cpu(), net.forward(x).cpu())
    assert cache.size == len(changes)


SHARED, FEATURES = SimpleNamespace(factor=1.0), []


class Writer(nn.Linear):
    def __init__(self, write):
        super().__init__(8, 8)
        self.write, self.short, self.long = write, deque([0], maxlen=1), deque([0] * 300, maxlen=300)

    def forward(self, x, given):
        self.write(self, given, FEATURES, y := super().forward(x))
        return y


@torch.no_grad()
def test_a_module_that_writes_to_a_container_is_not_replayed():
    writes = {
        "dict": (lambda net, given, features, y: given.update(x=y), "among its arguments"),
        "list": (lambda net, given, features, y: given["list"].pop(), "among its arguments"),
        "global": (lambda net, given, features, y: features.append(y), "a global variable"),
        "deque": (lambda net, given, features, y: net.short.append(y), "its own attributes"),
        "long deque": (lambda net, given, features, y: net.long.appendleft(y), "its own attributes"),
    }
    for name, (write, reason) in writes.items():
        net, x = Writer(write).to("hpu"), torch.ones(4, 8, device="hpu")
        cache = GraphCache(net, training=False, inference=True, limit=8)
        with pytest.warns(UserWarning, match=f"`Writer` changes .*{reason}"):
            for _ in range(3):
                FEATURES.clear()
                net(x, {"x": x, "list": [x]})
        assert cache.size == 0, name


@torch.no_grad()
def test_a_trace_and_an_export_see_the_operators():
    net, x = nn.Sequential(mlp(), mlp()).to("hpu"), torch.ones(4, 8, device="hpu")
    expected = net(x * 2).cpu()
    GraphCache(net, training=True, inference=True, limit=8)
    net[0](x), net[0](x)
    torch.testing.assert_close(torch.jit.trace(net, x)(x * 2).cpu(), expected)
    torch.testing.assert_close(torch.export.export(net, (x,)).module()(x * 2).cpu(), expected)
