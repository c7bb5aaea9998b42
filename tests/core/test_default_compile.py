"""`torch.compile` with no backend named: the card's graphs go to its compiler, and never to Inductor."""

import copy
import os
import warnings
from pathlib import Path

import pytest
import torch
from lightning import Fabric
from torch import nn
from torch.nn import functional as F

import lightning_hpu
from lightning_hpu import _command
from lightning_hpu._core import compile_backend
from tests.core.graph_records import record_graphs
from tests.models import Regression, assert_same_weights, batches, loader, mlp, train_in_plain_pytorch, trainer
from tests.processes import fork_ranks

HAS_DEFAULT = hasattr(torch.compiler, "set_default_backend")
needs_default = pytest.mark.skipif(not HAS_DEFAULT, reason="This torch has no default backend to set.")


def assert_like_the_cpu(compiled, plain, x, *others):
    inputs = [x.to(device, copy=True).requires_grad_() for device in ("hpu", "cpu")]
    results = [function(given, *others) for function, given in zip((compiled, plain), inputs, strict=True)]
    for result in results:
        result.square().sum().backward()
    torch.testing.assert_close((results[0], inputs[0].grad), (results[1], inputs[1].grad), check_device=False)


def about_compiling(caught):
    return [
        str(warning.message)
        for warning in caught
        if "uncompiled" in str(warning.message) or "no effect" in str(warning.message)
    ]


@needs_default
@pytest.mark.hpu
def test_each_way_to_call_it():
    @torch.compile
    def decorated(x):
        return x.sin()

    graphs, plain = record_graphs(), mlp()
    in_place = nn.Module()
    in_place.forward = lambda x: x.tanh()
    in_place.compile()
    pairs = [
        (decorated, torch.sin),
        (torch.compile(lambda x: x.cos(), mode="reduce-overhead", fullgraph=True), torch.cos),
        (torch.compile(options={"max_autotune": True})(lambda x: x.exp()), torch.exp),
        (torch.compile(copy.deepcopy(plain)).to("hpu"), plain),
        (in_place, torch.tanh),
    ]
    for compiled, reference in pairs:
        assert_like_the_cpu(compiled, reference, torch.randn(4, 8))
    assert len(graphs) == len(pairs)
    assert os.environ["PT_HPU_ENABLE_SYNAPSE_INPUT_REUSE"] == "0"


@pytest.mark.hpu
@pytest.mark.parametrize("dynamic", [None, True])
def test_the_card_gets_a_static_graph_for_each_shape_and_number(dynamic):
    def work(x, scale):
        x = F.group_norm(x * scale, 2).view(x.shape[0], 1, -1)
        return F.interpolate(x, size=x.shape[-1] * 2) / x.shape[0]

    compile_backend._MOST_SHAPES = 3
    graphs, compiled = (
        record_graphs(),
        torch.compile(work, dynamic=dynamic, backend=compile_backend.compile_around_faults),
    )
    calls = [(2, 0.5), (3, 1.5), (5, 1.5), (5, 2.5)]
    with pytest.warns(UserWarning, match="3 shapes.*uncompiled"):
        for size, scale in [*calls, (6, 0.25), (7, 0.5)]:
            assert_like_the_cpu(compiled, work, torch.randn(size, 4, 3), scale)
    count = len(graphs)
    for size, scale in calls:
        assert_like_the_cpu(compiled, work, torch.randn(size, 4, 3), scale)
    assert len(graphs) == count >= 6 and "interpolate" not in "".join(graphs)


@pytest.mark.hpu
def test_a_shape_that_depends_on_values():
    def work(x):
        return x.sin()[x > 0].cumsum(0) * x.shape[0]

    compiled = torch.compile(work, fullgraph=True, backend=compile_backend.compile_around_faults)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        for values in ([1.0, 2, -3], [1.0, -2, -3], [1.0, 2, 3, -4]):
            assert_like_the_cpu(compiled, work, torch.tensor(values))


@needs_default
@pytest.mark.hpu
def test_a_graph_on_the_host_goes_to_inductor_with_its_settings(monkeypatch):
    def note(graph, inputs, config_patches):
        settings.append(config_patches)
        return graph.forward

    graphs, settings = record_graphs(), []
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", note)
    for given in ({}, {"mode": "reduce-overhead"}, {"options": {"max-autotune": True}}):
        torch.compile(lambda x: x.sin(), **given)(torch.ones(2))
    assert (graphs, settings) == ([], [{}, {"triton.cudagraphs": True}, {"max_autotune": True}])


@pytest.mark.slow
@pytest.mark.hpu
def test_inductor_still_compiles_for_the_host():
    x = torch.randn(8)
    torch.testing.assert_close(torch.compile(lambda x: x.sin() + 1)(x), x.sin() + 1)
    assert (
        torch._dynamo.utils.counters["inductor"]
        and not torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_bypass"]
    )


@pytest.mark.hpu(ranks=2)
@pytest.mark.parametrize("strategy", ["hpu_fast_ddp", "ddp"])
def test_the_trainer_fits_a_compiled_module(strategy):
    graphs, model = record_graphs(), Regression()
    trainer(strategy=strategy).fit(torch.compile(model), loader(), loader(batches(1)))
    assert_same_weights(model, train_in_plain_pytorch(Regression(), ranks=2))
    assert any("linear" in graph for graph in graphs) == HAS_DEFAULT


@pytest.mark.parametrize("is_early", [False, True], ids=["after the bridge", "before the bridge"])
def test_fabric_trains_a_compiled_model_and_says_once_if_that_has_no_effect(is_early, lazy):
    def train():
        if not is_early:
            lightning_hpu.emulate()
        plain = mlp()
        model = torch.compile(copy.deepcopy(plain))
        lightning_hpu.emulate()
        graphs, model = record_graphs(), Fabric(accelerator="hpu", devices=1).setup(model)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for size in (2, 3, 4):
                assert_like_the_cpu(model, plain, torch.randn(size, 8))
        return len(graphs), about_compiling(caught)

    ((count, said),) = fork_ranks(train, cards=0, lazy=lazy)
    assert (count, len(said)) == ((3, 0) if HAS_DEFAULT and not lazy else (0, 1))
    assert all(("--eager" if lazy else "hpu_backend") in message for message in said)


def test_code_that_is_bound_to_inductor_runs_uncompiled_and_says_so_once():
    def run():
        early = torch.compile(lambda x: x.sin())
        lightning_hpu.emulate()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert_like_the_cpu(early, torch.sin, torch.randn(4))
            assert_like_the_cpu(torch.compile(lambda x: x.cos(), backend="inductor"), torch.cos, torch.randn(4))
        (said,) = about_compiling(caught)
        assert "hpu_backend" in said

    fork_ranks(run, cards=0)


def test_check_and_estimate_take_a_script_that_compiles(capfd):
    Path("train.py").write_text(
        "import torch, lightning\nfrom lightning.pytorch.demos.boring_classes import BoringModel\n"
        "lightning.Trainer(devices=1, max_steps=4, barebones=True).fit(torch.compile(BoringModel()))"
    )
    assert _command.main(["estimate", "train.py"]) == 0
    _command.main(["check", "train.py"])
    assert ("`torch.compile` has no backend" in capfd.readouterr().out) != HAS_DEFAULT
