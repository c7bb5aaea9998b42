"""A stopped run, resumed, ends with the weights of an unbroken one: with shuffling, masks, dropout and a schedule."""

import os
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.utilities.exceptions import SIGTERMException

from tests import processes
from tests.processes import fork_ranks
from tests.recipes import tiny


class Terminate(Callback):
    """The last rank sends itself SIGTERM within the batch that STOP_AT names."""

    def on_train_batch_start(self, trainer, *_):
        is_due = os.environ.get("STOP_AT") == str(trainer.fit_loop.total_batch_idx)
        if is_due and trainer.global_rank == trainer.world_size - 1:
            os.kill(os.getpid(), signal.SIGTERM)


def fit(recipe, folder, *more, ranks=1, lazy=False, stop_at=None, accelerator="hpu"):
    def run():
        options = "--data.train_file=train.jsonl", "--model.warmup_steps=3", "--trainer.log_every_n_steps=2"
        options += f"--trainer.callbacks+={__name__}.Terminate", "--trainer.logger=false", f"--output_dir={folder}"
        try:
            return tiny.run(
                recipe, "fit", *tiny.arguments(recipe, *options, *more, accelerator=accelerator)
            ).trainer.global_step
        except SIGTERMException:
            return "stopped"

    cards = ranks if accelerator == "hpu" else 0
    return fork_ranks(run, ranks=ranks, cards=cards, lazy=lazy, env={"STOP_AT": str(stop_at)})


def assert_same_run(folder, unbroken="whole"):
    torch.testing.assert_close(tiny.weights(folder), tiny.weights(unbroken), atol=0, rtol=0)
    for name in ("val_loss", "val_loss_before", "steps"):
        assert tiny.metrics(folder)[name] == tiny.metrics(unbroken)[name]


@pytest.mark.parametrize("recipe", ["bert", "t5"])
def test_ten_steps_equal_four_and_six_on_two_ranks_with_workers(recipe):
    tiny.make_model(recipe, dropout=0.2)
    tiny.make_data(recipe, 27)
    options = {"ranks": 2, "lazy": recipe == "bert"}
    fit(recipe, "whole", "--trainer.max_steps=10", **options)
    fit(recipe, "parts", "--trainer.max_steps=4", "--data.num_workers=1", **options)
    assert fit(recipe, "parts", "--trainer.max_steps=10", "--resume", **options) == [10, 10]
    assert_same_run("parts")


@pytest.mark.parametrize("streaming", [False, True], ids=["cached", "streamed"])
def test_sigterm_within_a_step_and_at_the_end_of_an_epoch(streaming):
    tiny.make_model("bert", dropout=0.2)
    tiny.make_data("bert", 12)  # with one held out, six batches an epoch
    options = "--trainer.accumulate_grad_batches=2", f"--data.streaming={streaming}", "--model.lr_schedule=linear"
    options += ("--trainer.max_steps=9",) if streaming else ("--trainer.max_epochs=3",)
    assert fit("bert", "whole", *options) == [9]
    for stop_at in (2, 5, 8):
        assert fit("bert", "parts", *options, "--resume", stop_at=stop_at) == ["stopped"]
        assert not Path("parts/model").exists()
    assert fit("bert", "parts", *options, "--resume") == [9]
    assert_same_run("parts")


def test_sigterm_to_one_rank_stops_both_on_the_cpu_too():
    tiny.make_model("t5", dropout=0.2)
    tiny.make_data("t5", 27)
    options = {"ranks": 2, "accelerator": "cpu"}
    fit("t5", "whole", "--trainer.max_epochs=1", **options)
    assert fit("t5", "parts", "--trainer.max_epochs=1", stop_at=2, **options) == ["stopped"] * 2
    fit("t5", "parts", "--resume", **options)
    assert_same_run("parts")


@pytest.mark.slow
def test_kill_9_loses_nothing_but_time():
    tiny.make_model("bert", dropout=0.2)
    tiny.make_data("bert", 30)
    options = "--data.train_file=train.jsonl", "--trainer.max_steps=60", "--save_every_n_steps=3"
    options = tiny.arguments("bert", *options, "--trainer.enable_progress_bar=false")
    job = processes.start(sys.executable, "-m", "recipes.bert", "fit", *options, "--output_dir=parts")
    deadline = time.monotonic() + processes.TIME_LIMIT
    while not Path("parts/checkpoints/last.ckpt").exists() and job.poll() is None and time.monotonic() < deadline:
        time.sleep(0.01)
    job.kill()
    processes.finish(job, expect_failure=True)
    assert not Path("parts/model").exists()
    tiny.run("bert", "fit", "--output_dir=parts", "--resume")
    tiny.run("bert", "fit", *options, "--output_dir=whole")
    assert_same_run("parts")


def test_a_run_moves_from_the_cpu_to_a_card_and_back():
    tiny.make_model("bert")
    tiny.make_data("bert", 12)
    fit("bert", "whole", "--trainer.max_steps=6", accelerator="cpu")
    for steps, accelerator in ((2, "cpu"), (4, "hpu"), (6, "cpu")):
        fit("bert", "parts", f"--trainer.max_steps={steps}", "--resume", accelerator=accelerator)
    assert tiny.metrics("parts")["val_loss"] == pytest.approx(tiny.metrics("whole")["val_loss"], rel=1e-5)
