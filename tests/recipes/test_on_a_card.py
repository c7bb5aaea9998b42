"""Each recipe's command line fits and predicts on a card with its default switches, and agrees with the CPU."""

import json
import runpy
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image

import lightning_hpu_recipes.stable_diffusion.cli  # noqa: F401  so that each process need not import it
from lightning_hpu._core import config
from tests.check.test_recipes_are_clean import RECIPES
from tests.processes import BARE, fork_ranks


def run(recipe, *words):
    sys.argv = [recipe, *words, "--trainer.devices=1", "--trainer.enable_progress_bar=false"]
    runpy.run_module(f"lightning_hpu_recipes.{recipe}", run_name="__main__")


def predictions(folder):
    if pictures := sorted(Path(folder).glob("images/*.png")):
        return torch.tensor([list(Image.open(path).tobytes()) for path in pictures])
    return [json.loads(line)["prediction"] for line in Path(folder, "predictions.jsonl").read_text().splitlines()]


# These take longest to compile, so CI runs them without switches in eager mode.
SLOW_TO_COMPILE = {"t5": ["fit", "predict"], "stable_diffusion": ["fit"]}


@pytest.mark.parametrize("recipe", RECIPES)
def test_fit_and_predict(recipe, lazy):
    fit_and_predict(recipe, lazy, plain=[] if lazy else SLOW_TO_COMPILE.get(recipe, []))


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("recipe", SLOW_TO_COMPILE)
def test_fit_and_predict_with_everything_compiled(recipe):
    fit_and_predict(recipe, lazy=False, plain=[])


def fit_and_predict(recipe, lazy, plain):
    def command(name, *words):
        with pytest.MonkeyPatch.context() as patch:
            if name not in plain:
                patch.delenv(config.VARIABLE)
            run(recipe, name, *words)

    def job():
        for device in ("cpu", "hpu"):
            given = [*options, f"--trainer.accelerator={device}"]
            if device == "hpu" and not lazy:
                given.append("--trainer.strategy=hpu_fast_ddp")
            command("predict", *given, f"--output_dir=predicted-{device}")
        command("fit", *given, "--trainer.max_steps=3", "--trainer.precision=bf16-mixed", "--output_dir=fitted")

    options = RECIPES[recipe](recipe)
    fork_ranks(job, lazy=lazy)
    on_card, on_cpu = predictions("predicted-hpu"), predictions("predicted-cpu")
    assert len(on_cpu) >= 19
    assert (on_card - on_cpu).abs().max() <= 1 if recipe == "stable_diffusion" else on_card == on_cpu
    scores = json.loads(Path("fitted/metrics.json").read_text())
    assert 0 < scores["val_loss"] < float("inf")


def test_bert_fails_on_the_bare_card():
    def job():
        with pytest.raises(RuntimeError, match="cannot gather int64"):
            run("bert", "fit", *options)

    options = RECIPES["bert"]("bert")
    fork_ranks(job, env=BARE)
