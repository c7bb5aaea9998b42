"""Each recipe's command line fits and predicts on a card, in both modes, and gives what it gives on the CPU."""

import json
import runpy
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image

import lightning_hpu_recipes.stable_diffusion.cli  # noqa: F401  so that each process need not import it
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
        Path("graphs.json").write_text('{"use_hpu_graphs": true}')
        for device in ("cpu", "hpu"):
            given = [*options, f"--trainer.accelerator={device}"]
            graphs = ["--trainer.strategy=SingleHPUStrategy", "--trainer.strategy.gaudi_config=graphs.json"]
            if device == "hpu":
                given += graphs if lazy else ["--trainer.strategy=hpu_fast_ddp"]
            run(recipe, "predict", *given, f"--output_dir=predicted-{device}")
        run(recipe, "fit", *given, "--trainer.max_steps=3", "--trainer.precision=bf16-mixed", "--output_dir=fitted")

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
