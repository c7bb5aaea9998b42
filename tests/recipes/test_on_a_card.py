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


@pytest.mark.parametrize("recipe", RECIPES)
def test_fit_and_predict(recipe, lazy):
    def job():
        for device in ("cpu", "hpu"):
            given = [*options, f"--trainer.accelerator={device}"]
            if device == "hpu" and not lazy:
                given.append("--trainer.strategy=hpu_fast_ddp")
            with pytest.MonkeyPatch.context() as patch:
                if recipe == "t5" and not lazy:  # its compiled decoding is slow to start, and has a test of its own
                    patch.setenv(config.VARIABLE, "{}")
                run(recipe, "predict", *given, f"--output_dir=predicted-{device}")
        run(recipe, "fit", *given, "--trainer.max_steps=3", "--trainer.precision=bf16-mixed", "--output_dir=fitted")

    options = RECIPES[recipe](recipe)
    fork_ranks(job, lazy=lazy, env={config.VARIABLE: None})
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
