"""Scripts that were written for other devices, more of them, or more steps than `check` runs."""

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


def checked(capfd, script, steps=4):
    Path("train.py").write_text(script)
    _command.main(["check", "--json", f"--steps={steps}", "train.py"])
    output = capfd.readouterr()
    return json.loads(output.out), output.err


LOOP = """\
import lightning as L, torch

fabric = L.Fabric(devices={devices})
fabric.launch()
model = torch.nn.Linear(4, 8)
model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 0.1))
loader = fabric.setup_dataloaders(torch.utils.data.DataLoader(torch.ones(200, 4), 2))
for epoch in range({epochs}):
    for count, batch in enumerate(loader, start=1):
        fabric.backward(model(batch).sum())
        if count % 3 == 0:
            optimizer.step()
    with torch.no_grad():
        results = [{result} for batch in loader]
    fabric.save("last.ckpt", dict(model=model))
    fabric.print("Trained on", count, "and validated on", len(results))
"""


@pytest.mark.parametrize(("devices", "epochs"), [(1, 1), (2, 5)])
def test_a_hand_written_loop_goes_on_to_validate_and_save(devices, epochs, capfd):
    report, printed = checked(capfd, LOOP.format(devices=devices, epochs=epochs, result="model(batch)"))
    assert (report["findings"], report["steps"]) == ([], {"training": 4, "validation": 4})
    assert printed.count("Trained on") == printed.count("Trained on 12 and validated on 4") == 1
    assert any("stopped at train.py:10. What the script does later" in note for note in report["notes"]) == (epochs > 1)


def test_a_fault_in_a_hand_written_validation_is_found(capfd):
    report, _ = checked(capfd, LOOP.format(devices=1, epochs=5, result="torch.fft.fft(model(batch))"))
    assert report["verdict"].startswith("It fails on a card as it stands. Start with the `unsupported` at train.py:14")


def test_a_loop_that_draws_its_batches_is_not_blamed_for_their_end(capfd):
    loop = "batches = iter(loader)\nfor _ in range(50):\n    fabric.backward(model(next(batches)).sum())\n"
    report, _ = checked(capfd, LOOP.format(devices=1, epochs=0, result=0) + loop + "    optimizer.step()\n")
    assert report["findings"] == []
    assert any("stopped at train.py:19" in note for note in report["notes"])


SAVING = """\
import lightning as L, torch
from lightning.pytorch.callbacks import ModelCheckpoint

class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 8)

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def validation_step(self, batch):
        self.log("val_loss", self.net(batch).square().mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

saving, loader = ModelCheckpoint({options}), torch.utils.data.DataLoader(torch.ones(200, 4), 2)
trainer = L.Trainer(devices={devices}, max_epochs=4, callbacks=[saving])
trainer.fit(Model(), loader, loader)
{afterwards}
"""


@pytest.mark.parametrize(
    ("options", "devices", "afterwards"),
    [
        ("every_n_train_steps=100", 1, "Model.load_from_checkpoint(saving.best_model_path)"),
        ("monitor='val_loss', every_n_epochs=2", 2, "trainer.validate(dataloaders=loader, ckpt_path='best')"),
    ],
)
def test_a_checkpoint_that_is_due_only_later_is_there_to_load(options, devices, afterwards, capfd):
    report, _ = checked(capfd, SAVING.format(options=options, devices=devices, afterwards=afterwards))
    assert report["findings"] == []


@pytest.mark.parametrize(("steps", "verdict"), [(4, "Its steps run. It then raised"), (500, "It fails on a card")])
def test_an_error_is_in_doubt_only_after_a_shortened_run(steps, verdict, capfd):
    script = SAVING.format(options="", devices=1, afterwards="assert trainer.global_step > 20")
    report, _ = checked(capfd, script.replace("max_epochs=4", "max_steps=6, limit_val_batches=1"), steps)
    assert report["verdict"].startswith(verdict) and "train.py:21" in report["verdict"]
