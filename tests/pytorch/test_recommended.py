"""`GaudiConfig.recommended()` suits every run at the first try."""

import json
import pickle
import warnings
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from torch import nn

from lightning_hpu import GaudiConfig, HPUDeepSpeedStrategy, SingleHPUStrategy
from lightning_hpu._core import bridge, config
from tests.conformance import test_table
from tests.models import Regression, assert_same_weights, batches, loader, mlp, train_in_plain_pytorch, trainer

AS_ON_THE_COMMAND_LINE = {config.VARIABLE: json.dumps(config.changes(GaudiConfig.recommended()))}


@pytest.mark.hpu
def test_the_strategy_decides_and_the_user_has_the_last_word(lazy):
    given = GaudiConfig.recommended(use_fused_rms_norm=False)
    strategy = trainer(strategy=SingleHPUStrategy(gaudi_config=given)).strategy
    in_lazy_mode = {"use_hpu_graphs": "auto", "pipelining_fwd_bwd": True, "use_fused_clip_norm": "auto"}
    expected = (in_lazy_mode if lazy else {"torch_compile": True}) | {"use_fused_experts": "auto"}
    assert config.changes(strategy.gaudi_config) == expected
    assert given == GaudiConfig.recommended(use_fused_rms_norm=False)

    strategy = pickle.loads(pickle.dumps(strategy))
    strategy.gaudi_config.torch_compile = strategy.gaudi_config.use_hpu_graphs = False
    strategy.check_switches()
    assert not (strategy.gaudi_config.torch_compile or strategy.gaudi_config.use_hpu_graphs)

    conflict = GaudiConfig.recommended(**{"torch_compile" if lazy else "use_hpu_graphs": True})
    with pytest.raises(MisconfigurationException, match=r"needs (eager|lazy) mode"):
        trainer(strategy=SingleHPUStrategy(gaudi_config=conflict))


def test_it_is_read_back_from_a_file():
    given = GaudiConfig.recommended(recompute_attention=False, autocast_fp32_ops=[])
    Path("gaudi_config.json").write_text(json.dumps(config.changes(given)))
    assert GaudiConfig.from_pretrained(".") == given


def complaints(run):
    """Return the plugin's warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run()
    return [str(each.message) for each in caught if "lightning_hpu" in each.filename and each.category is UserWarning]


def with_sgd(*middle):
    return Regression(lambda: mlp(*middle), lambda parameters: torch.optim.SGD(parameters, 0.3))


@pytest.mark.hpu(ranks=2, env=AS_ON_THE_COMMAND_LINE)
def test_every_strategy_trains_without_a_complaint(lazy):
    # ZeRO 3 comes last, since DeepSpeed leaves its own `F.linear` in the process, which torch 2.9 cannot trace.
    names = ["hpu_fast_ddp", "hpu_ddp", *["hpu_fsdp"] * (not lazy), "hpu_deepspeed_stage_2", "hpu_deepspeed_stage_3"]
    expected = train_in_plain_pytorch(with_sgd(nn.RMSNorm(8)), ranks=2, clip=0.2, count=3).net(batches(1)[0][0])
    for name in names:
        model, run = with_sgd(nn.RMSNorm(8)), trainer(strategy=name, gradient_clip_val=0.2)
        assert not complaints(lambda: run.fit(model, loader(batches(3)))), name  # noqa: B023
        switches = run.strategy.gaudi_config
        assert bool(switches.use_hpu_graphs if lazy else switches.torch_compile) != name.endswith("3")
        torch.testing.assert_close(run.predict(model, loader(batches(1)))[0], expected, atol=1e-4, rtol=0)


@pytest.mark.hpu(env=AS_ON_THE_COMMAND_LINE)
def test_a_refusal_that_is_learnt_late_turns_the_switch_off(lazy):
    strategy = trainer(strategy=HPUDeepSpeedStrategy(stage=2, offload_optimizer=True)).strategy
    assert strategy.gaudi_config.torch_compile or strategy.gaudi_config.use_hpu_graphs
    strategy.config["zero_optimization"]["stage"] = 3
    strategy.check_switches()
    assert not (strategy.gaudi_config.torch_compile or strategy.gaudi_config.use_hpu_graphs)


@pytest.mark.hpu(lazy=True, env=AS_ON_THE_COMMAND_LINE)
def test_the_vendors_clipping_takes_only_what_it_can(monkeypatch):
    kernels, stock = [], bridge.fused_clip_norm
    monkeypatch.setattr(bridge, "fused_clip_norm", lambda *given: kernels.append(stock(*given)) or kernels[-1])
    run = trainer(gradient_clip_val=0.01, gradient_clip_algorithm="value")
    assert not complaints(lambda: run.fit(with_sgd(), loader()))
    for norm, last_type, is_fused in ((1, torch.float32, 0), (2, torch.bfloat16, 0), (2, torch.float32, 1)):
        fabric, net = L.Fabric(accelerator="hpu", devices=1), mlp()
        net[-1].to(last_type)
        net, optimizer = fabric.setup(net, torch.optim.SGD(net.parameters(), 1))
        fabric.backward(sum(weight.float().sum() for weight in net.parameters()))
        total = fabric.clip_gradients(net, optimizer, max_norm=1, norm_type=norm)
        assert (total.item(), len(kernels)) == (pytest.approx(144 ** (1 / norm), rel=0.01), is_fused)


@pytest.mark.hpu(env=AS_ON_THE_COMMAND_LINE)
def test_a_gradient_penalty_trains(lazy):
    class Penalised(Regression):
        def loss(self, batch, *_):
            x = batch[0].clone().requires_grad_()
            (slope,) = torch.autograd.grad(self.net(x).square().sum(), x, create_graph=True)
            return slope.square().mean()

    def make():
        return Penalised(lambda: mlp(nn.RMSNorm(8)), lambda parameters: torch.optim.SGD(parameters, 0.1))

    trainer().fit(model := make(), loader())
    assert_same_weights(model, train_in_plain_pytorch(make()), atol=1e-4)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("strategy", test_table.STRATEGIES.values())
@pytest.mark.parametrize("adapter", test_table.ADAPTERS)
def test_the_tables_of_features_hold(adapter, strategy, lazy, monkeypatch):
    if strategy not in test_table.strategies_of(adapter, lazy):
        pytest.skip("the adapter or the mode lacks this strategy")
    monkeypatch.setenv(config.VARIABLE, AS_ON_THE_COMMAND_LINE[config.VARIABLE])
    test_table.check(adapter, "", [strategy], "32-true", lazy)
