"""`torch_compile` gives the results of plain PyTorch, whatever the model does and however the compiler fails."""

import copy
import inspect
import pickle
import warnings
from collections import deque
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from benchmarks import launches
from lightning_hpu import GaudiConfig, HPUDDPStrategy, HPUFastDDPStrategy, HPUFSDPStrategy, emulator
from lightning_hpu._core import compile_backend
from lightning_hpu._core.compilation import CompiledRegions
from lightning_hpu._core.graphs import GraphCache
from tests.models import Regression, batches, loader, mlp, rank, train_in_plain_pytorch, trainer

pytestmark = pytest.mark.hpu


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def break_compiler(forward=None, backward=None):
    """Have the bridge's compiler pass its graphs through these functions. Return the list of the graphs it gets."""
    from habana_frameworks.torch.dynamo.compile_backend import _as_one_graph
    from torch._dynamo.backends.common import aot_autograd

    def compiler(fault):
        return lambda traced, inputs: (fault or (lambda run: run))(_as_one_graph(traced, inputs))

    def backend(graph, inputs, **_):
        graphs.append(graph)
        stages = {"fw_compiler": compiler(forward), "bw_compiler": compiler(backward)}
        return aot_autograd(**stages, keep_inference_input_mutations=True)(graph, inputs)

    graphs = []
    torch.compiler.reset()
    torch._dynamo.lookup_backend("hpu_backend")
    torch._dynamo.backends.registry._COMPILER_FNS["hpu_backend"] = backend
    return graphs


def boxed(function):
    function._boxed_call = True
    return function


def refuses(run):
    raise RuntimeError("synStatus 26")


def fails_to_launch(run):
    return boxed(lambda inputs: refuses(run(inputs)))


def is_off(run):
    return boxed(lambda inputs: [x * 1.1 if x is not None and x.is_floating_point() else x for x in run(inputs)])


def draws_otherwise(run):
    """As a card does, where a compiled graph has seeds of its own."""
    return boxed(lambda inputs: (torch.rand(1, device="hpu"), run(inputs))[1])


@contextmanager
def named(*expected):
    """Expect exactly these warnings about regions, each given by some of its words."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    said = [str(warning.message) for warning in caught if warning.category is UserWarning]
    said = [message for message in said if message.startswith("`")]
    assert len(said) == len(expected) and all(map(str.__contains__, said, expected)), said


class Pair:
    """A model on the card with its switch on, and a plain copy."""

    def __init__(self, plain, lazy=False):
        self.plain, self.model = plain, copy.deepcopy(plain).to("hpu")
        self.both = self.model, self.plain
        self.graphs = (
            GraphCache(self.model, training=True, inference=True, limit=32) if lazy else CompiledRegions(self.model)
        )

    def step(self, loss=lambda model, x: model(x).square().sum(), rows=4, times=1):
        """Compare the loss, the gradients and the buffers, and return the launches."""
        for _ in range(times):
            x, results, before = torch.randn(rows, 8), [], emulator.counts()
            for model in self.both:
                model.zero_grad()
                torch.manual_seed(rows)
                value = loss(model, x.to(next(model.parameters()).device, copy=True))
                value.backward()
                results.append((value, [p.grad for p in model.parameters()], list(model.buffers())))
            spent = emulator.counts() - before
            torch.testing.assert_close(*results, check_device=False, atol=1e-4, rtol=1e-4)
        return spent.flushes


class Block(nn.Module):
    def __init__(self, *middle):
        super().__init__()
        self.inner, self.scale, self.calls = mlp(*middle), 1.0, []

    def forward(self, x):
        return x + self.inner(x) * self.scale


def blocks(*middle):
    return nn.Sequential(*(Block(*copy.deepcopy(middle)) for _ in range(3)))


@pytest.mark.parametrize(
    ("faults", "words"),
    [
        ({"forward": refuses}, "failed to compile: RuntimeError: synStatus 26"),
        ({"backward": refuses}, "synStatus 26"),
        ({"forward": fails_to_launch}, "synStatus 26"),
        ({"forward": is_off}, "differs from plain eager mode in its output"),
        ({"backward": is_off}, "differs from plain eager mode in its gradient"),
    ],
    ids=["forward", "backward", "launch", "output", "gradient"],
)
def test_a_faulty_graph_runs_plainly_and_is_named_once(faults, words):
    graphs = break_compiler(**faults)
    with named(words):
        Pair(blocks(nn.BatchNorm1d(8))).step(lambda model, x: model(x.requires_grad_() + 1).square().sum(), times=2)
    assert len(graphs) == 1


def test_other_rounding_is_no_fault(monkeypatch):
    def in_float32(graph, _):
        def run(*inputs):
            with torch.autocast("hpu", enabled=False):
                return [output.bfloat16() for output in graph(*inputs)]

        return run

    monkeypatch.setattr(compile_backend, "compile_as_it_is", in_float32)
    layers = (layer for _ in range(10) for layer in (nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU()))
    with named(), torch.autocast("hpu", torch.bfloat16):
        Pair(nn.Sequential(*layers, nn.Linear(8, 8))).model(torch.randn(32, 8, device="hpu"))


def test_the_check_leaves_no_trace():
    class Busy(nn.Linear):
        def __init__(self):
            super().__init__(8, 8)
            self.norm, self.last = nn.BatchNorm1d(8), []
            self.register_buffer("total", torch.zeros(8))

        def forward(self, x):
            self.total.data.add_(x.detach().sum(0))
            self.last.append(1)
            return self.norm(super().forward(x.mul_(2))) + self.total

    def loss(model, x):
        x = x.requires_grad_() + 1
        return (model(x) * x).square().sum()

    pair, seen = Pair(Busy()), []
    pair.model.weight.register_hook(seen.append)
    with named():
        pair.step(loss)
    assert (len(seen), pair.model.last) == (1, [1])

    model, results = mlp(nn.Dropout()).to("hpu"), []
    for _ in range(2):
        torch.manual_seed(0)
        results.append((model(torch.ones(4, 8, device="hpu")), torch.rand(2, device="hpu"), torch.rand(2)))
        CompiledRegions(model)
    torch.testing.assert_close(*results)


def test_a_graph_that_draws_other_numbers_is_still_checked():
    class Noisy(nn.Linear):
        def forward(self, x, mask):
            x = F.dropout(super().forward(x))
            x = F.scaled_dot_product_attention(x, x, x, mask, 0.5)
            return x + torch.randn_like(x), torch.randint(1000, (8,), device=x.device)

    for faults, words in (({}, ()), ({"backward": is_off}, ["its gradient"])):
        break_compiler(forward=draws_otherwise, **faults)
        with named(*words):
            Pair(Noisy(8, 8)).model(torch.randn(1, 1, 4, 8).to("hpu"), torch.ones(1, 1, 4, 4).tril().bool().to("hpu"))


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_both_runs_of_a_checkpoint_drop_the_same(is_reentrant):
    break_compiler(forward=draws_otherwise)
    model, x = Pair(nn.Sequential(nn.Linear(8, 8), nn.Dropout())).model, torch.randn(4, 8, device="hpu")
    for is_hooked in (False, True):
        handles = [model[0].register_forward_hook(lambda *_: None)] * is_hooked
        output = checkpoint(model, x.requires_grad_(), use_reentrant=is_reentrant)
        for handle in handles:
            handle.remove()
        model.zero_grad()
        output.sum().backward()
        torch.testing.assert_close(model[0].bias.grad, 2.0 * (output != 0).sum(0))


@pytest.mark.parametrize("fault", [draws_otherwise, refuses])
def test_a_checkpoint_within_a_region_saves_memory_and_drops_the_same(fault):
    class Saving(nn.Linear):
        def forward(self, x):
            return checkpoint(lambda x: F.dropout(F.linear(x.sin(), self.weight, self.bias)), x, use_reentrant=False)

    break_compiler(forward=fault)
    model, x, saved = Pair(Saving(8, 8)).model, torch.randn(4, 8, device="hpu"), []
    with named(*["failed to compile"] * (fault is refuses)):
        with torch.autograd.graph.saved_tensors_hooks(lambda kept: saved.append(kept) or kept, lambda kept: kept):
            output = model(x)
        output.sum().backward()
    torch.testing.assert_close(model.bias.grad, 2.0 * (output != 0).sum(0))
    assert not any(kept.shape == x.shape and kept.data_ptr() != x.data_ptr() for kept in saved)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_within_a_region_updates_statistics_as_usual(is_reentrant):
    class Saving(Block):
        def forward(self, x):
            return checkpoint(self.inner, self.inner[0](x), use_reentrant=is_reentrant)

    with named():
        Pair(Saving(nn.BatchNorm1d(8))).step(lambda model, x: (model(x) * model(x + 1)).sum(), rows=16, times=2)


def test_a_deque_keeps_its_bound():
    class Window(Block):
        def forward(self, x):
            self.calls.append(x.detach())
            return self.inner(sum(self.calls) / len(self.calls))

    model = Window()
    model.calls = deque(maxlen=2)
    with named("uses a deque"):
        Pair(model).step(times=4)


def test_code_that_cannot_be_traced_runs_once_and_its_parts_are_compiled():
    class Reads(Block):
        def forward(self, x):
            self.calls.append(x.sum().item())
            return super().forward(x)

    pair = Pair(nn.Sequential(nn.Linear(8, 8), Reads()))
    with named("`1` cannot be traced"):
        count = pair.step(times=3)
    assert len(pair.model[1].calls) == 3
    pair.graphs.remove()
    assert count < pair.step()


def test_the_callers_own_errors_are_those_of_plain_pytorch(lazy):
    class Picky(nn.Embedding):
        def forward(self, x):
            if x.dim() == 3:
                raise KeyError("too many")
            return super().forward(x) @ self.weight[:4]

    model, ids = Pair(Picky(8, 4), lazy).model, torch.zeros(2, dtype=torch.long, device="hpu")
    with named():
        for _ in range(3):
            with pytest.raises(KeyError, match="too many"):
                model(ids.view(1, 1, 2))
            with pytest.raises(RuntimeError, match="indices") as caught:
                model(ids.float())
            assert type(caught.value) is RuntimeError and caught.value.__context__ is None
            with pytest.raises(TypeError, match="positional argument"):
                model()
            model(ids)


def test_new_shapes_and_values_stop_being_compiled():
    graphs, pair = break_compiler(), Pair(nn.Sequential(nn.Linear(8, 8)))
    with named("`Sequential` keeps getting new shapes"):
        counts = [pair.step(rows=rows) for rows in range(2, 13)]
    assert len(graphs) == 8 and pair.step(rows=2) == pair.step(rows=3) < counts[-1]

    class Counts(nn.Linear):
        count = 0

        def forward(self, x):
            self.count += 1
            return super().forward(x) * self.count

    with named("keeps getting new Python values"):
        Pair(Counts(8, 8)).step(times=10)


def test_hooks_that_are_added_later_run(lazy):
    pair, everywhere = Pair(blocks(), lazy), nn.modules.module
    count = pair.step(times=3)
    hooks = {
        "forward_hook": lambda module, inputs, output: output * 0.5,
        "forward_pre_hook": lambda module, inputs: (inputs[0] + 1,),
        "full_backward_hook": lambda module, inputs, outputs: (None if inputs[0] is None else inputs[0] * 3,),
        "full_backward_pre_hook": lambda module, outputs: (outputs[0] * 2,),
    }
    for kind, hook in hooks.items():
        for name in ("1", "1.inner.1"):
            handles = [getattr(model.get_submodule(name), f"register_{kind}")(hook) for model in pair.both]
            pair.step(times=3)
            for handle in handles:
                handle.remove()
        with getattr(everywhere, f"register_module_{kind}")(hook):
            pair.step(times=3)
    assert pair.step() == count or lazy


def test_attributes_modes_and_freezing_may_change(lazy):
    pair = Pair(blocks(nn.BatchNorm1d(8)), lazy)
    changes = (
        lambda model: setattr(model[1], "scale", 0.5),
        lambda model: model.eval(),
        lambda model: model[2].requires_grad_(False),
        lambda model: model.train().requires_grad_(True),
    )
    with named():
        for change in (id, *changes):
            for model in pair.both:
                change(model)
            pair.step(times=3 if lazy else 1)


def penalty(model, x):
    (slope,) = torch.autograd.grad((score := model(x.requires_grad_()).sum()), x, create_graph=True)
    return slope.square().sum() + score


def test_a_second_derivative():
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x**3

        @staticmethod
        def backward(ctx, gradient):
            return gradient * 3 * ctx.saved_tensors[0] ** 2

    class Cubed(nn.Linear):
        def forward(self, x):
            return Cube.apply(super().forward(x))

    def unannounced(model, x):
        return penalty(model, x.requires_grad_() * 2)

    Pair(blocks(nn.BatchNorm1d(8))).step(unannounced, rows=32, times=2)
    normalised = mlp(nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)))
    for model, fault in ((normalised, None), (mlp(nn.Dropout()), None), (Cubed(8, 8), None), (Cubed(8, 8), refuses)):
        break_compiler(fault)
        pair = Pair(model)
        if not isinstance(model, nn.Sequential) or model is normalised:  # the CPU drops other elements
            pair.step(penalty)
        with warnings.catch_warnings(), pytest.raises(RuntimeError, match="torch_compile=False"):
            warnings.simplefilter("ignore")
            unannounced(pair.model, torch.randn(4, 8, device="hpu"))


def test_an_unused_output_gives_no_gradient_and_a_graph_may_be_kept(lazy):
    class TwoHeads(nn.ModuleDict):
        def forward(self, x):
            return [head(x) for head in self.values()]

    def twice(model, x):
        (loss := model(x)[0].square().sum()).backward(retain_graph=True)
        return loss

    Pair(TwoHeads({"used": mlp(), "unused": mlp()}), lazy).step(twice, times=3)


def test_independent_outputs_may_each_have_a_backward_pass():
    class ActorAndCritic(nn.ModuleList):
        def forward(self, x, y, is_shared=False):
            action = self[0](x)
            value = self[1](y + (action if is_shared else action.detach()))
            return action.tanh(), value.tanh()

    def one_by_one(model, x):
        action, value = model(*((x * part.bias).sin() for part in model))
        action.sum().backward()
        return value.sum()

    pair, x = Pair(ActorAndCritic([nn.Linear(8, 8), nn.Linear(8, 8)])), torch.randn(4, 8, device="hpu")
    with named():
        pair.step(one_by_one, times=2)
    action, value = pair.model(x, x, is_shared=True)
    value.sum().backward(inputs=[pair.model[1].weight])
    with pytest.raises(RuntimeError, match=r"retain_graph=True.*torch_compile=False"):
        action.sum().backward()


def test_features_that_a_model_hands_out_get_their_whole_gradient():
    class Explained(Block):
        def forward(self, x):
            features = self.inner[0](x).chunk(2, 1)
            return features[0], self.inner[2](torch.cat(features, 1).tanh())

    def loss(model, x):
        features, scores = model(x)
        features.register_hook(lambda gradient: -gradient)
        return (torch.autograd.grad(scores.sum(), features, retain_graph=True)[0] * features).sum() + scores.sum()

    Pair(Explained()).step(loss)


def test_a_copy_of_a_routed_module_has_its_own_weights(lazy):
    class Model(Regression):
        def forward(self, x):
            return self.net(x)

    model, x = Pair(Model(), lazy).model, torch.ones(1, 8, device="hpu")
    assert list(inspect.signature(model.forward).parameters) == ["x"]
    twin = copy.deepcopy(model)
    nn.init.zeros_(twin.net[2].weight)
    torch.testing.assert_close(twin(x)[0], twin.net[2].bias)
    pickle.dumps(Pair(nn.LSTM(8, 8), lazy).model.cpu())


@pytest.mark.hpu(ranks=2)
@pytest.mark.parametrize(
    "kind", [HPUDDPStrategy, pytest.param(HPUFastDDPStrategy, marks=pytest.mark.exhaustive), HPUFSDPStrategy]
)
def test_ranks_may_decide_differently(kind):
    class Model(Regression):
        def forward(self, x):
            return self.net(x)

        def loss(self, batch, *_):
            return F.mse_loss(self(batch[0]), batch[1])

    class Faulty(Model):
        def on_train_start(self):
            self.graphs = break_compiler(backward=is_off if rank() else None)

    make = mlp if kind is HPUDDPStrategy else blocks
    model = Faulty(make, lambda weights: torch.optim.SGD(weights, 0.1))
    made = trainer(strategy=kind(gaudi_config=GaudiConfig(torch_compile=True)))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        made.fit(model, loader(batches(3)))
    assert any("runs uncompiled" in str(warning.message) for warning in caught) == bool(rank()) and model.graphs
    weights = {name: x.full_tensor() if kind is HPUFSDPStrategy else x for name, x in model.named_parameters()}
    expected = train_in_plain_pytorch(Model(make, model.make_optimizer), ranks=2, count=3)
    torch.testing.assert_close(weights, dict(expected.named_parameters()), check_device=False)


def test_the_launches_of_a_step(lazy):
    switch = {"use_hpu_graphs" if lazy else "torch_compile": True}
    with named(*["reads a value from the card"] * lazy):  # BERT looks whether its mask hides anything
        assert launches.launches(launches.HandWritten, **switch) <= 40
        assert launches.launches(launches.Bert, **switch) <= 100
