"""Every run begins with one line that says what it uses."""

import logging.handlers

import lightning as L
import pytest

from lightning_hpu import GaudiConfig, HPUFastDDPStrategy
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
        start, switches = line.split(", switches: ")
        assert (
            start == f"HPU: 2 x GAUDI2, {'lazy' if lazy else 'eager'} mode, precision bf16-mixed, strategy hpu_fast_ddp"
        )
        assert {"pipelining_fwd_bwd", "use_fused_attention", "autocast_policy=vendor"} <= set(switches.split(", "))
        assert "use_hpu_graphs" not in switches
    for name in () if lazy else ("hpu_deepspeed_stage_2", "hpu_fsdp"):
        assert len(announcements(lambda name=name: trainer(strategy=name).fit(Regression(), loader()))) == (rank() == 0)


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
