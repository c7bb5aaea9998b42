"""With a monitored score, `model/` holds the weights that were validated at the best step."""

import csv
import os
import re
import shlex
import signal
from pathlib import Path

import pytest
import torch
import torch._inductor.compile_fx  # DeepSpeed would import it in every forked rank
from lightning.pytorch import Callback, callbacks
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities.exceptions import SIGTERMException
from safetensors.torch import load_file

from lightning_hpu.utilities import StoredCheckpoint, gather_state_dict
from lightning_hpu_recipes.common.errors import RecipeError
from tests.processes import ROOT, fork_ranks
from tests.recipes import tiny
from tests.recipes.llm import tiny as llm
from tests.recipes.test_t5_sharded import SHARDED_FSDP

STOPPING = "--trainer.callbacks+=EarlyStopping", "--trainer.callbacks.monitor=val_score", "--trainer.callbacks.mode=max"
WITHIN_EPOCHS = "--data.batch_size=1", "--trainer.val_check_interval=2"  # of four steps
QUIET = "--trainer.logger=false", "--trainer.enable_progress_bar=false", "--trainer.num_sanity_val_steps=0"
NEEDS_AVERAGING = pytest.mark.skipif(not hasattr(callbacks, "WeightAveraging"), reason="needs Lightning 2.6")


class Judge(Callback):
    """Gives the step `peak` the highest score, and keeps the weights and the loss of each validation."""

    def __init__(self, peak: int = 2):
        self.peak = peak

    def on_validation_batch_end(self, trainer, module, *_):
        module.log("val_score", -abs(trainer.global_step - self.peak) * 1.0, batch_size=1)

    def on_validation_epoch_start(self, trainer, module):
        weights = gather_state_dict(module.model)
        if trainer.is_global_zero:
            torch.serialization.save(weights, f"weights-{trainer.global_step}.pt")

    def on_validation_end(self, trainer, module):
        if trainer.is_global_zero:
            Path(f"loss-{trainer.global_step}").write_text(str(trainer.callback_metrics["val_loss"].item()))

    def on_train_batch_start(self, trainer, *_):
        if os.environ.get("STOP_AT") == str(trainer.global_step + 1):
            os.kill(os.getpid(), signal.SIGTERM)
        if os.environ.get("FAIL_AT") == str(trainer.global_step + 1):
            raise ZeroDivisionError


class Tracker(Logger):
    """Like a logger of a service, it has no folder."""

    name, version, save_dir = "tracker", "0", None

    def log_hyperparams(self, *_, **__):
        pass

    def log_metrics(self, metrics, step=None):
        Path(f"tracked-{step}").touch()


def judged(peak):
    return f"--trainer.callbacks+={__name__}.Judge", f"--trainer.callbacks.peak={peak}"


def fit(*more, peak=2, accelerator="cpu"):
    """Each epoch has two steps."""
    words = "--data.train_file=train.jsonl", "--data.validation_file=held.jsonl", "--model.rouge=false", *QUIET
    words += "--output_dir=out", f"--data.batch_size={2 // int(os.environ.get('WORLD_SIZE', 1))}", *more, *judged(peak)
    return tiny.run("t5", "fit", *tiny.arguments("t5", *words, accelerator=accelerator))


@pytest.fixture(autouse=True)
def t5():
    tiny.make_model("t5", dropout=0.2)
    tiny.make_data("t5", 4)
    tiny.make_data("t5", 2, "held.jsonl")


def assert_exported(step, last):
    exported, validated, metrics = tiny.weights("out"), torch.load(f"weights-{step}.pt"), tiny.metrics("out")
    torch.testing.assert_close(exported, {name: validated[name] for name in exported}, atol=0, rtol=0)
    assert (metrics["best_step"], metrics["steps"]) == (step, last)
    assert metrics["val_loss"] == float(Path(f"loss-{step}").read_text())
    assert metrics["val_loss_last"] == float(Path(f"loss-{last}").read_text())
    assert StoredCheckpoint("out/checkpoints/best.ckpt").header()["global_step"] == step


def test_the_best_survives_interruptions_and_the_last_checkpoint_stays_the_last(monkeypatch):
    fit("--output_dir=plain", "--trainer.max_epochs=4")
    options = *STOPPING, "--trainer.callbacks.patience=2", "--trainer.max_epochs=9", "--resume"
    for name, step, error in (("FAIL_AT", 3, ZeroDivisionError), ("STOP_AT", 4, SIGTERMException)):
        with monkeypatch.context() as patch, pytest.raises(error):
            patch.setenv(name, str(step))
            fit(*options, peak=4)
    fit(*options, peak=4)
    assert_exported(4, last=8)
    last, plain = (torch.load(f"{folder}/checkpoints/last.ckpt")["state_dict"] for folder in ("out", "plain"))
    torch.testing.assert_close(last, plain, atol=0, rtol=0)

    fit("--overwrite", "--trainer.max_epochs=1")
    assert "best_step" not in tiny.metrics("out")
    assert not Path("out/checkpoints/best.ckpt").exists()


def test_a_last_step_that_is_validated_after_the_fit_competes_too():
    options = *STOPPING, "--trainer.max_epochs=3", "--trainer.check_val_every_n_epoch=2"
    fit(*options, peak=6)
    assert_exported(6, last=6)
    fit(*options, "--overwrite", peak=4)
    assert_exported(4, last=6)

    Path("out/checkpoints/best.ckpt").rename("best.ckpt")
    with pytest.raises(RecipeError, match=r"best\.ckpt is missing"):
        fit(*options, "--resume", peak=4)
    Path("best.ckpt").rename("out/checkpoints/best.ckpt")
    tiny.make_data("t5", 3, "held.jsonl")
    with pytest.raises(RecipeError, match="on other validation data"):
        fit(*options, "--resume", peak=4)
    assert_exported(4, last=6)


def test_a_run_that_has_stopped_early_goes_on_only_with_more_patience():
    options = "--trainer.max_epochs=9", "--trainer.num_sanity_val_steps=-1", "--resume", *STOPPING
    befores = set()
    for patience, last in ((1, 4), (1, 4), (3, 8)):
        fit(*options, f"--trainer.callbacks.patience={patience}")
        assert_exported(2, last)
        befores.add(tiny.metrics("out")["val_loss_before"])
    assert len(befores) == 1


@pytest.mark.parametrize(
    ("limit", "first", "more"),
    [("max_epochs", 3, ()), ("max_steps", 6, ()), ("max_steps", 5, ()), ("max_steps", 6, WITHIN_EPOCHS)],
)
def test_a_finished_run_that_is_extended_stops_where_an_unbroken_one_does(limit, first, more):
    options = *STOPPING, "--trainer.callbacks.patience=3", *more
    fit(*options, f"--trainer.{limit}=20", "--output_dir=unbroken")
    for steps in (first, first, 20):
        fit(*options, f"--trainer.{limit}={steps}", "--resume")
    assert_exported(2, last=8)
    extended, unbroken = (torch.load(f"{folder}/checkpoints/last.ckpt")["state_dict"] for folder in ("out", "unbroken"))
    torch.testing.assert_close(extended, unbroken, atol=0, rtol=0)


@pytest.mark.parametrize("validated", [1.0, 0])
def test_an_extended_run_keeps_the_verdict_on_its_last_training_score(validated):
    options = "--trainer.callbacks+=EarlyStopping", "--trainer.callbacks.monitor=train_loss"
    options += "--trainer.callbacks.min_delta=99", "--trainer.callbacks.patience=2", "--trainer.log_every_n_steps=1"
    for epochs in (2, 9):
        fit(*options, f"--trainer.limit_val_batches={validated}", f"--trainer.max_epochs={epochs}", "--resume")
    assert tiny.metrics("out")["steps"] == 6  # the first epoch sets the score, and two more fail to beat it


@pytest.mark.parametrize("limit", ["max_epochs", "max_steps"])
def test_a_run_from_anothers_checkpoint_has_its_own_patience_and_says_which_steps_compete(limit):
    options = f"--trainer.{limit}=20", *STOPPING
    fit(*options, "--trainer.callbacks.patience=1", "--output_dir=first")
    fit(*options, "--trainer.callbacks.patience=2", "--ckpt_path=first/checkpoints/best.ckpt")
    assert_exported(2, last=6)
    with pytest.warns(UserWarning, match="chosen among the steps after 4"):
        fit(*options, "--trainer.callbacks.patience=3", "--ckpt_path=first/checkpoints/last.ckpt", "--overwrite")
    assert_exported(6, last=8)


@pytest.mark.parametrize("peak", [4, 6])
def test_a_run_from_the_best_step_goes_on_as_the_first_did(peak):
    options = "--trainer.max_epochs=9", *WITHIN_EPOCHS, *STOPPING, "--trainer.callbacks.patience=2"
    fit(*options, "--output_dir=first", peak=peak)
    fit(*options, "--output_dir=second", "--ckpt_path=first/checkpoints/best.ckpt", peak=peak)
    fit(*options, "--ckpt_path=second/checkpoints/best.ckpt", peak=peak)
    assert_exported(peak, last=peak + 4)
    again, first = (torch.load(f"{folder}/checkpoints/last.ckpt")["state_dict"] for folder in ("out", "first"))
    torch.testing.assert_close(again, first, atol=0, rtol=0)


def test_a_score_that_should_rise_is_not_minimised():
    with pytest.raises(RecipeError, match="mode max"):
        fit("--trainer.callbacks+=EarlyStopping", "--trainer.callbacks.monitor=val_rouge1")


@NEEDS_AVERAGING
def test_an_early_stop_keeps_the_trained_weights_beside_the_averaged_ones():
    fit("--output_dir=plain", "--trainer.max_epochs=2")
    fit("--trainer.callbacks+=WeightAveraging", *STOPPING, "--trainer.callbacks.patience=1")
    assert_exported(2, last=4)
    last, plain = (torch.load(f"{folder}/checkpoints/last.ckpt") for folder in ("out", "plain"))
    torch.testing.assert_close(last["current_model_state"], plain["state_dict"], atol=0, rtol=0)


@NEEDS_AVERAGING
def test_averaged_weights_and_a_users_own_checkpoints_and_logger():
    own = "--trainer.callbacks+=ModelCheckpoint", "--trainer.callbacks.monitor=val_score"
    own += "--trainer.callbacks.mode=max", "--trainer.callbacks.save_weights_only=true"
    own += ("--trainer.callbacks.save_last=true",)
    fit("--trainer.callbacks+=WeightAveraging", *own, f"--trainer.logger={__name__}.Tracker", peak=4)
    assert_exported(4, last=6)
    assert sorted(path.name for path in Path("out/snapshots").iterdir()) == ["epoch=1-step=4.ckpt", "last.ckpt"]
    assert list(Path().glob("tracked-*")) and Path("out/logs/csv/version_0/metrics.csv").exists()
    with pytest.raises(RecipeError, match="another `dirpath`"):
        fit(*own, "--trainer.callbacks.dirpath=out/checkpoints", "--overwrite")


@pytest.mark.parametrize(
    ("strategy", "lazy"),
    [
        pytest.param(SHARDED_FSDP, False, id="fsdp"),
        pytest.param(["--trainer.strategy=hpu_deepspeed_stage_3"], False, id="zero3", marks=pytest.mark.exhaustive),
        pytest.param(["--trainer.strategy=hpu_deepspeed_stage_2"], True, id="zero2", marks=pytest.mark.exhaustive),
        pytest.param(["--trainer.strategy=hpu_fsdp"], False, id="fsdp_file", marks=pytest.mark.exhaustive),
        pytest.param([], True, id="ddp", marks=pytest.mark.exhaustive),
    ],
)
def test_on_two_cards(strategy, lazy):
    def run(*more, peak):
        fit(*strategy, *STOPPING, *more, peak=peak, accelerator="hpu")

    fork_ranks(lambda: run("--trainer.max_epochs=2", peak=2), ranks=2, lazy=lazy)
    assert_exported(2, last=4)
    later = "--resume", "--trainer.max_epochs=3", "--trainer.check_val_every_n_epoch=2"
    fork_ranks(lambda: run(*later, peak=2), ranks=2, lazy=lazy)
    assert_exported(2, last=6)
    Path("out").rename("first")
    anew = "--ckpt_path=first/checkpoints/best.ckpt", "--trainer.max_epochs=2"
    fork_ranks(lambda: run(*anew, peak=2), ranks=2, lazy=lazy)
    assert_exported(2, last=4)


@NEEDS_AVERAGING
def test_a_run_that_resumes_after_its_last_step_exports_the_averaged_weights_again():
    fit("--trainer.callbacks+=WeightAveraging", "--trainer.max_epochs=1")
    averaged = {name: weight.clone() for name, weight in tiny.weights("out").items()}
    fit("--resume")
    torch.testing.assert_close(tiny.weights("out"), averaged, atol=0, rtol=0)


def test_the_best_adapter_is_exported():
    llm.save()
    llm.write_texts("texts.jsonl", "text", 12)
    words = "--data.train_file=texts.jsonl", "--data.max_length=32", "--model.lora_rank=2", "--model.learning_rate=0.1"
    llm.run("fit", *words, *QUIET, *STOPPING, *judged(2), "--data.batch_size=64")
    exported, validated = load_file("out/model/adapter/adapter_model.safetensors"), torch.load("weights-2.pt")
    validated = {name.replace(".default", ""): weight for name, weight in validated.items() if ".lora_" in name}
    torch.testing.assert_close(exported, validated, atol=0, rtol=0)
    assert (tiny.metrics("out")["best_step"], tiny.metrics("out")["steps"]) == (2, 3)


def test_the_manuals_commands_stop_early_and_log_elsewhere():
    page = (ROOT / "docs/recipes/README.md").read_text().replace("\\\n", "")
    stopping, logging = map(shlex.split, re.findall(r"^python -m lightning_hpu_recipes\.t5 fit (.*)", page, re.M))
    own = "--data.train_file=train.jsonl", "--data.validation_file=held.jsonl", "--model.rouge=false"
    with pytest.warns(match="No step was as good as the model that the run began with"):
        tiny.run("t5", "fit", *tiny.arguments("t5", *own, "--model.learning_rate=3", *stopping, *logging))
    with Path("runs/t5-1/logs/csv/version_0/metrics.csv").open() as file:
        losses = [float(row["val_loss"]) for row in csv.DictReader(file) if row["val_loss"]]
    assert losses.index(min(losses)) == len(losses) - 3
    assert list(Path("boards").rglob("events.*"))
    tiny.run("t5", "validate", *tiny.arguments("t5", *own, "--model.model_name_or_path=runs/t5-1/model"))
    for folder in ("runs/t5-1", "runs/t5-2"):
        assert tiny.metrics(folder)["val_loss"] == pytest.approx(min(losses))
