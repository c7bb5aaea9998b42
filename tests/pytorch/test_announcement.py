"""Every run begins with one line that says what it uses."""

import logging.handlers

import lightning as L
import pytest

from lightning_hpu import GaudiConfig, HPUFastDDPStrategy, SingleHPUStrategy
from lightning_hpu._core import config
from tests.models import Regression, loader, mlp, rank, trainer


def announcements(run):
    handler = logging.handlers.BufferingHandler(1000)
    for package in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric"):
        logging.getLogger(package).addHandler(handler)
    run()
    return [record.getMessage() for record in handler.buffer if record.getMessage().startswith("HPU")]


@pytest.mark.hpu(ranks=2)
def test_rank_0_names_the_cards_the_mode_the_precision_and_the_switches(lazy):
    strategy = HPUFastDDPStrategy(gaudi_config=GaudiConfig(pipelining_fwd_bwd=True, autocast_policy="vendor"))
    lines = announcements(lambda: trainer(strategy=strategy, precision="bf16-mixed").fit(Regression(), loader()))
    assert len(lines) == (rank() == 0)
    for line in lines:
        start, switches = line.partition(". For more")[0].split(", switches: ")
        assert (
            start == f"HPU: 2 x GAUDI2, {'lazy' if lazy else 'eager'} mode, precision bf16-mixed, strategy hpu_fast_ddp"
        )
        assert {"pipelining_fwd_bwd", "use_fused_attention", "autocast_policy=vendor"} <= set(switches.split(", "))
        assert "use_hpu_graphs" not in switches
        assert ("recommended" in line) != lazy
    for name in () if lazy else ("hpu_deepspeed_stage_3", "hpu_fsdp"):
        lines = announcements(lambda name=name: trainer(strategy=name).fit(Regression(), loader()))
        assert ["recommended" in line for line in lines] == [name == "hpu_fsdp"] * (rank() == 0)


@pytest.mark.hpu
def test_a_plain_eager_run_is_told_what_would_take_effect(monkeypatch):
    def line(switches=None):
        strategy = trainer(strategy=SingleHPUStrategy(gaudi_config=switches)).strategy
        return announcements(lambda: strategy.announce("32-true"))[0]

    assert "GaudiConfig.recommended()" in line() and "lightning-hpu run --recommended" in line()
    own = line(GaudiConfig(use_fused_adam=True))
    assert "GaudiConfig.recommended()" in own and "--recommended" not in own
    assert "switches: torch_compile, " in line(GaudiConfig.recommended())
    for chosen in (GaudiConfig.recommended(torch_compile=False), GaudiConfig(torch_compile=True)):
        assert "more speed" not in line(chosen)
    monkeypatch.setenv(config.VARIABLE, "{}")
    assert line().endswith("pass `--recommended` in place of `--gaudi-config`.")


@pytest.mark.hpu(env={"LIGHTNING_HPU_EMULATE_CARD": "gaudi3"})
def test_fabric_says_it_once_with_or_without_a_launch():
    def run(launches):
        fabric = L.Fabric(accelerator="hpu", devices=1)
        if launches:
            fabric.launch()
        fabric.setup(mlp())
        fabric.setup(mlp())

    for launches in (False, True):
        (line,) = announcements(lambda launches=launches: run(launches))
        assert line.startswith("HPU: 1 x GAUDI3, eager mode, precision 32-true, strategy hpu_single")
