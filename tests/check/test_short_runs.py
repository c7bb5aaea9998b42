"""Strategy objects that were written for other devices, or for more of them than `check` runs."""

import json
from pathlib import Path

import pytest

from lightning_hpu import _command

SCRIPT = """\
import lightning as L, torch
from lightning.fabric.strategies import DDPStrategy

class Mine(DDPStrategy):
    pass

fabric = L.Fabric({arguments})
fabric.launch()
assert fabric.world_size == 2 and type(fabric.strategy).__name__ == "{becomes}"
model = fabric.setup_module(torch.nn.Linear(4, 8))
optimizer = fabric.setup_optimizers(torch.optim.SGD(model.parameters(), 0.1))
while True:
    fabric.backward(model(torch.ones(2, 4, device=fabric.device)).sum())
    optimizer.step()
"""


@pytest.mark.parametrize(
    ("arguments", "becomes", "cures"),
    [
        ("devices=8, strategy=DDPStrategy()", "HPUDDPStrategy", []),
        ("strategy=DDPStrategy(parallel_devices=[torch.device('cuda')] * 4)", "HPUDDPStrategy", ["Name the card"]),
        ("devices=2, strategy=Mine()", "HPUFastDDPStrategy", ["Derive it"]),
    ],
)
def test_a_strategy_object_is_checked_on_two_cards(arguments, becomes, cures, capfd):
    Path("train.py").write_text(SCRIPT.format(arguments=arguments, becomes=becomes))
    assert _command.main(["check", "--json", "--steps=2", "train.py"]) != 2
    findings = [each for each in json.loads(capfd.readouterr().out)["findings"] if each["kind"] in ("cuda", "error")]
    assert len(findings) == len(cures), findings
    assert all(cure in finding["cure"] for cure, finding in zip(cures, findings, strict=True))


MESH = """\
import lightning as L
from lightning_hpu.fabric.strategies import HPUModelParallelStrategy

fabric = L.Fabric(devices=8, strategy=HPUModelParallelStrategy(lambda model, mesh: model, 2, 4))
fabric.launch()
fabric.print("The mesh is", tuple(fabric.strategy.device_mesh.shape))
"""


def test_a_mesh_of_eight_cards_shrinks_to_two(capfd):
    Path("train.py").write_text(MESH)
    _command.main(["check", "train.py"])
    assert "The mesh is (1, 2)" in capfd.readouterr().err
