import json
import os
import signal
import sys
from pathlib import Path

import pytest
import safetensors.torch  # noqa: F401  so that each forked check need not import it
import torch
import torch._dynamo

from lightning_hpu import GaudiConfig, SingleHPUStrategy, _command
from lightning_hpu._core import bridge
from lightning_hpu.callbacks import GaudiCheck
from lightning_hpu.emulator import counts
from tests.check import scripts
from tests.models import Regression, assert_same_weights, batches, loader, train_in_plain_pytorch, trainer
from tests.processes import finish, start


@pytest.fixture
def check(capfd):
    def run(*arguments, steps=8):
        status = _command.main(["check", "--json", f"--steps={steps}", *(arguments or ["train.py"])])
        return status, json.loads(capfd.readouterr().out)

    return run


def files():
    paths = (path for path in Path().rglob("*") if "__pycache__" not in path.parts)
    return {str(path): path.is_file() and path.read_bytes() for path in paths}


@pytest.mark.parametrize("name", scripts.FAULTS)
def test_a_planted_fault_is_found_at_its_line_and_its_mended_twin_is_clean(name, check):
    fault = scripts.FAULTS[name]
    line = scripts.write(**fault.planted)
    status, report = check(*fault.options, "train.py")
    found = [(finding["kind"], Path(finding["file"]).name, finding["line"]) for finding in report["findings"]]
    assert (status, found) == (1, [(fault.kind, "train.py", line)]), report["findings"]
    assert fault.says in report["findings"][0]["message"]
    assert fault.cure in report["findings"][0]["cure"]

    scripts.write(**fault.mended)
    status, report = check(*fault.options, "train.py")
    assert (status, report["findings"], report["steps"]["training"]) == (0, [], 8)
    assert report["steps"]["validation"] >= 4


def test_one_run_finds_several_faults_and_prints_the_worst_first(capfd):
    step = "print(loss.item())\nloss = loss + logits[logits > 0].sum()\nloss = loss + torch.ones(()).cuda()  # here"
    line = scripts.write(step=step, trainer="trainer = L.Trainer()")  # with the progress bar, which reads the loss
    assert _command.main(["check", "--steps", "6", "train.py"]) == 1
    output = capfd.readouterr().out
    assert [text for text in output.splitlines() if text.startswith("train.py")] == [
        f"train.py:{line}: cuda, 6 times",
        f"train.py:{line - 1}: dynamic_shape, 6 times in 6 steps",
        f"train.py:{line - 2}: host_sync, 6 times in 6 steps",
    ]
    assert "| print(loss.item())" in output
    assert "fits Gaudi 1 (32 GB), fits Gaudi 2 (94.6 GB), fits Gaudi 3 (128 GB)" in output
    assert "Emulation cannot tell: speed" in output


def test_peak_memory_is_measured_and_growth_is_noted(check):
    scripts.write(model="self.kept = []", step="self.kept.append(torch.empty(2**20, device=self.device))")
    status, report = check()
    assert (status, report["peak_memory_bytes"] // 2**20) == (0, 8 * 4)
    assert any("grew by 4.00 MB" in note for note in report["notes"])


SAVES = """\
import os, pathlib, shutil, safetensors.torch
trainer.save_checkpoint("kept/final.ckpt")
torch.save(model.state_dict(), "model.pt")
safetensors.torch.save_file({"x": torch.ones(1)}, "model.safetensors")
pathlib.Path("new/deep").mkdir(parents=True)
pathlib.Path("new/deep/result").write_text(os.environ["LIGHTNING_HPU_RUNS"])
os.rename("new", "newer")
open("log", "a").write("more")
os.rename("kept", "moved")
shutil.rmtree("old")
"""


@pytest.mark.parametrize("ending", ["", "os.kill(os.getpid(), 9)"], ids=["ends", "is killed"])
def test_the_users_files_are_as_they_were(ending, tmp_path_factory, monkeypatch):
    temporary = tmp_path_factory.mktemp("t")
    monkeypatch.setattr("tempfile.tempdir", str(temporary))
    made = (
        'saver = L.pytorch.callbacks.ModelCheckpoint("kept", "final", save_last=True, enable_version_counter=False)\n'
        'trainer = L.Trainer(callbacks=saver, logger=L.pytorch.loggers.CSVLogger("logs"), max_steps=2)'
    )
    scripts.write(trainer=made, end=SAVES + ending)
    for name in ("kept/final.ckpt", "model.pt", "model.safetensors", "log", "old/inner/file"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"the real {name}")
    before = files()
    assert _command.main(["check", "train.py"]) == (2 if ending else 0)
    assert files() == before
    assert not list(temporary.iterdir())


def test_a_script_finds_its_logs_and_checkpoints_where_it_put_them(check):
    made = (
        'saver, logger = L.pytorch.callbacks.ModelCheckpoint("kept", "final"), L.pytorch.loggers.CSVLogger("logs")\n'
        "trainer = L.Trainer(callbacks=saver, logger=logger, max_steps=2)"
    )
    scripts.write(trainer=made, end='open("logs/lightning_logs/version_0/metrics.csv"), open("kept/final.ckpt")')
    assert check()[0] == 0


def test_nothing_goes_to_a_remote_folder_or_through_another_logger(check):
    made = """
class Uploading(L.pytorch.loggers.CSVLogger):
    log_metrics = None
saver = L.pytorch.callbacks.ModelCheckpoint("memory://kept")
loggers = [Uploading("logs"), L.pytorch.loggers.CSVLogger("memory://logs")]
trainer = L.Trainer(callbacks=saver, logger=loggers, max_steps=2, default_root_dir="memory://root")"""
    end = 'import fsspec\nassert saver.best_model_path and not fsspec.filesystem("memory").find("/")'
    scripts.write(trainer=made, step='self.logger.experiment.add_image("x", x)', end=end)
    assert check()[0] == 0


def test_a_finished_run_is_checked_from_its_start(check):
    made = 'trainer = L.Trainer(callbacks=L.pytorch.callbacks.ModelCheckpoint("kept", save_last=True), max_steps=2)'
    scripts.write(trainer=made)
    Path("train.py").write_text(Path("train.py").read_text().replace("[:10], 4))", '[:10], 4), ckpt_path="last")'))
    Path("kept").mkdir()
    Path("kept/last.ckpt").write_text("of the real run")
    assert check()[1]["steps"]["training"] == 2


def test_a_script_on_pytorch_lightning_is_checked(check):
    line = scripts.write(step="print(loss.item())  # here")
    Path("train.py").write_text(
        Path("train.py").read_text().replace("import lightning as", "import pytorch_lightning as")
    )
    assert [(finding["kind"], finding["line"]) for finding in check()[1]["findings"]] == [("host_sync", line)]


FABRIC = """\
import lightning as L, torch
fabric = L.Fabric(accelerator="hpu", devices={devices})
fabric.launch()
model = torch.nn.Linear(4, 4)
model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 0.1))
while True:
    loss = model(torch.ones(2, 4, device=fabric.device)).sum()
    {step}
    fabric.backward(loss)
    optimizer.step()
"""


@pytest.mark.parametrize(
    ("devices", "step", "kinds"),
    [
        (1, "loss.item()", ["host_sync"]),
        (2, "pass", []),
        (2, "fabric.is_global_zero and fabric.barrier()", ["rank_mismatch"]),
    ],
)
def test_a_loop_on_fabric_is_checked_and_stopped(devices, step, kinds, check):
    Path("train.py").write_text(FABRIC.format(devices=devices, step=step))
    assert [(finding["kind"], finding["line"]) for finding in check()[1]["findings"]] == [(kind, 8) for kind in kinds]


def test_the_installed_command_changes_no_file_when_it_is_terminated():
    scripts.write(step='torch.save(x, "model.pt")\nprint("SAVED", flush=True)\n__import__("time").sleep(200)')
    Path("model.pt").write_text("the real one")
    before = files()
    process = start(sys.executable, "-m", "lightning_hpu_command", "check", "train.py")
    assert "database writes" in "".join(iter(lambda: process.stdout.readline() or "SAVED\n", "SAVED\n"))
    process.send_signal(signal.SIGTERM)
    finish(process, expect_failure=True)
    assert (process.returncode, files()) == (128 + signal.SIGTERM, before)


def test_a_module_gets_its_arguments_and_reads_back_its_download(check):
    Path("project").mkdir()
    hook = 'def prepare_data(self):\n    open(sys.argv[2], "w").close()'
    scripts.write("project/__main__.py", top="import sys", hook=hook, end='open("data set.csv").close()')
    assert check("-m", "project", "--steps", "data set.csv", steps=2)[0] == 0
    assert not Path("data set.csv").exists()


def test_the_script_chooses_the_mode_if_it_does_so_before_importing_torch(check):
    setting = 'os.environ["PT_HPU_LAZY_MODE"] = "1"'
    scripts.write(top=f"import os\n{setting}\nimport lightning_hpu\nlightning_hpu.emulate(2)")
    status, report = check(steps=2)
    assert (status, report["mode"]) == (0, "lazy")
    scripts.write(top=f"import os, torch\n{setting}")
    status, report = check()
    assert status == 2
    assert "too late" in report["findings"][0]["message"]


@pytest.mark.parametrize(
    ("source", "says"),
    [
        ("print('no trainer')", None),
        ("\nraise KeyError('planted')", "KeyError: 'planted'"),
        ("\ndef broken(:", "SyntaxError"),
        ("import os\nos.execvp('true', ['true'])", "another program"),
    ],
)
def test_a_script_that_trains_nothing_is_not_called_clean(source, says, check):
    Path("train.py").write_text(source)
    status, report = check()
    assert status == 2
    assert [(says in finding["message"], finding["line"]) for finding in report["findings"]] == [(True, 2)] * bool(says)


@pytest.mark.parametrize(("arguments", "says"), [(["absent.py"], "no script"), (["--steps=0", "x"], "at least 1")])
def test_bad_arguments_are_refused(arguments, says, capfd):
    assert _command.main(["check", *arguments]) == 2
    assert says in capfd.readouterr().err


class Reads(Regression):
    def loss(self, batch, *_):
        loss = super().loss(batch)
        self.last = loss.item()
        return loss


@pytest.mark.hpu
def test_the_callback_changes_no_result_and_steps_aside(lazy, capfd):
    watcher, model = GaudiCheck(steps=3), Reads()
    strategy = SingleHPUStrategy(gaudi_config=GaudiConfig(use_hpu_graphs=lazy))
    trainer(callbacks=watcher, strategy=strategy).fit(model, loader())
    assert_same_weights(model, train_in_plain_pytorch(Reads()))
    (finding,) = watcher.report.findings
    assert (finding.kind, finding.file, finding.count, finding.steps) == ("host_sync", __file__, 3, 3)
    assert torch._C._len_torch_dispatch_stack() == torch._C._len_torch_function_stack() == 0
    assert not torch.nn.modules.module._global_forward_hooks


@pytest.mark.hpu
@pytest.mark.parametrize("operator", ["pow", "mul", "clamp_max", "add", "leaky_relu"])
def test_a_recompilation_is_reported_when_the_bridge_counts_one(operator, lazy):
    class Model(Regression):
        def loss(self, batch, batch_idx, _):
            compiled.append(counts().compilations)
            return getattr(torch.ops.aten, operator)(super().loss(batch), 1 + batch_idx / 10)

    watcher, compiled = GaudiCheck(), []
    trainer(callbacks=watcher).fit(Model(), loader(batches(8)))
    assert [finding.kind for finding in watcher.report.findings] == ["recompilation"] * (compiled[-1] > compiled[3])


@pytest.mark.hpu
def test_the_callback_reports_the_bridges_cpu_fallbacks():
    class Model(Regression):
        def loss(self, batch, *_):
            return super().loss(batch) + torch.linalg.det(batch[0].T @ batch[0]) * 0

    watcher = GaudiCheck()
    trainer(callbacks=watcher).fit(Model(), loader())
    (finding,) = watcher.report.findings
    assert (finding.kind, finding.count) == ("cpu_fallback", 6)
    assert bridge.cpu_fallbacks() == {"aten::_linalg_det": 6}


@pytest.mark.hpu
def test_the_callback_reports_the_error_that_ends_a_run_and_does_not_mend_it():
    class Model(Regression):
        def loss(self, batch, *_):
            return super().loss([batch[0] + torch.ones(8), batch[1]])

    watcher = GaudiCheck()
    with pytest.raises(RuntimeError, match="same device"):
        trainer(callbacks=watcher).fit(Model(), loader())
    assert [(finding.kind, os.path.basename(finding.file)) for finding in watcher.report.findings] == [
        ("cpu_tensor", "test_check.py")
    ]
