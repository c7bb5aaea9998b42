"""Run folders of earlier releases open, and their runs go on."""

import json
import pkgutil
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch import Callback

from lightning_hpu_recipes.common import migration
from lightning_hpu_recipes.common.errors import RecipeError
from tests.recipes import tiny

# The paths under which releases defined or stored the classes that a Trainer's options can name.
RELEASED = {
    "lightning_hpu": """accelerator.HPUAccelerator checkpoint.HPUCheckpointIO precision.HPUPrecisionPlugin
        profiler.HPUProfiler GaudiConfig config.GaudiConfig callbacks.GaudiCheck callbacks.check.GaudiCheck
        callbacks.memory.MemoryMonitor callbacks.recompilation.RecompilationMonitor callbacks.throughput.ThroughputMeter
        pytorch.callbacks.ThroughputMeter HPUParallelStrategy strategies.HPUDDPStrategy strategies.ddp.HPUDDPStrategy
        strategies.cluster.OpenMPIEnvironment pytorch.plugins.environments.OpenMPIEnvironment
        strategies.ddp.HPUFastDDPStrategy strategies.deepspeed.HPUDeepSpeedStrategy strategies.fast_ddp.FastDDPStrategy
        strategies.fsdp.HPUFSDPStrategy strategies.sharded_precision.HPUDeepSpeedPrecisionPlugin
        strategies.sharded_precision.HPUFSDPPrecision strategies.single.SingleHPUStrategy""",
    "lightning_hpu_recipes.common": """checkpoints.LastCheckpoint outputs.RunFolder predictions.PredictionWriter
        report.Report cli.report.Report""",
}


def test_each_released_class_path_leads_to_its_class():
    for path in (f"{package}.{path}" for package, paths in RELEASED.items() for path in paths.split()):
        (stored,) = yaml.safe_load(migration.rename_classes(yaml.safe_dump([{"class_path": path, "name": path}])))
        assert pkgutil.resolve_name(stored["class_path"]).__name__ == path.rpartition(".")[2]
        assert stored["name"] == path
    for path in ("lightning_hpu.fabric.strategies.HPUDDPStrategy", "my_lightning_hpu.profiler.Profiler", "Timer"):
        assert migration.rename_classes(f"class_path: {path}") == f"class_path: {path}"


class Start(Callback):
    def on_train_start(self, trainer, module):
        self.step, self.weights = trainer.global_step, {name: w.clone() for name, w in module.state_dict().items()}
        self.moments = [state["exp_avg"].clone() for state in trainer.optimizers[0].state_dict()["state"].values()]


def fit(folder, steps, *more):
    quiet = "--trainer.logger=false", "--trainer.enable_progress_bar=false", "--trainer.limit_val_batches=0"
    options = "--data.train_file=train.jsonl", "--data.hold_out=0", f"--trainer.max_steps={steps}", *quiet, *more
    return tiny.run("bert", "fit", *tiny.arguments("bert", f"--output_dir={folder}", *options)).trainer


def as_format_1(source, folder):
    shutil.copytree(source, folder)
    checkpoint = torch.load(path := Path(folder, "checkpoints/last.ckpt"))
    del checkpoint["data_version"], checkpoint["data_digest"]
    del checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"][0]["seed"]
    path.unlink()
    torch.save(checkpoint, path.with_suffix(".previous"))  # as a kill left it
    options = yaml.safe_load((config := Path(folder, "config.yaml")).read_text())
    options["trainer"]["plugins"] = [{"class_path": "lightning_hpu.checkpoint.HPUCheckpointIO"}]
    config.write_text(yaml.safe_dump(options))
    return checkpoint


def test_a_fit_of_format_1_goes_on_with_as_many_fewer_or_more_samples():
    tiny.make_model("bert")
    tiny.make_data("bert", 8)
    fit("whole", 8)
    fit("begun", 3)
    fit("one epoch", 4)
    for begun, step, samples in (("begun", 3, 8), ("begun", 3, 3), ("begun", 3, 13), ("one epoch", 4, 14)):
        stored = as_format_1(begun, folder := f"with{samples}")
        tiny.make_data("bert", samples)
        with pytest.warns(UserWarning, match="goes on with today's preparation"):
            trainer = fit(folder, 8, "--resume", f"--trainer.callbacks+={__name__}.Start")
        start = next(callback for callback in trainer.callbacks if type(callback).__name__ == "Start")
        assert (start.step, trainer.global_step) == (step, 8)
        torch.testing.assert_close(start.weights, dict(stored["state_dict"]), atol=0, rtol=0)
        moments = [state["exp_avg"] for state in stored["optimizer_states"][0]["state"].values()]
        torch.testing.assert_close(start.moments, moments, atol=0, rtol=0)
        assert torch.load(f"{folder}/checkpoints/last.ckpt")["data_version"] == 3
    torch.testing.assert_close(tiny.weights("with8"), tiny.weights("whole"), atol=0, rtol=0)


def test_a_fit_of_format_2_goes_on_with_the_crlf_that_it_had_dropped():
    tiny.make_model("bert")
    tiny.make_data("bert", 4)
    fit("out", 1)
    Path("train.jsonl").write_text(Path("train.jsonl").read_text().replace(" w", r"\r\nw", 1))
    with pytest.raises(RecipeError, match="had other training data"):
        fit("out", 2, "--resume")
    torch.save(torch.load(path := "out/checkpoints/last.ckpt") | {"data_version": 2}, path)
    with pytest.warns(UserWarning, match="goes on with today's preparation"):
        assert fit("out", 2, "--resume").global_step == 2


@pytest.mark.parametrize("job", [None, "5f3a", '{"input": 7, "data_version": 1}'])
def test_a_predict_of_format_1_starts_again_and_keeps_its_results_aside(job):
    tiny.make_model("bert")
    Path("questions.txt").write_text("w1 [MASK]\nw2 [MASK]\n")
    Path("out").mkdir()
    Path("out/predictions.partial").write_text(earlier := json.dumps([0, {"prediction": "of another input"}]) + "\n")
    if job:
        Path("out/predictions.job").write_text(job)
    options = "--data.predict_file=questions.txt", "--output_dir=out", "--resume", "--trainer.logger=false"
    with pytest.warns(UserWarning, match="They start again"):
        tiny.run("bert", "predict", *tiny.arguments("bert", *options))
    assert [row["text"] for row in tiny.predictions("out")] == ["w1 [MASK]", "w2 [MASK]"]
    assert Path("out/predictions.earlier").read_text() == earlier
