import json
from pathlib import Path

import datasets
import pytest

import lightning_hpu_recipes.stable_diffusion.cli  # noqa: F401  so that each check need not import it
from lightning_hpu import _command
from tests.recipes import tiny
from tests.recipes.llm import tiny as tiny_llm
from tests.recipes.stable_diffusion import pipelines

_NO_SANITY = "--trainer.num_sanity_val_steps=0"  # validation still runs after training


def text_recipe(recipe):
    tiny.make_model(recipe, dropout=0.1)
    tiny.make_data(recipe, 40)
    tiny.make_data(recipe, 3, "held.jsonl")
    texts = [" ".join([*tiny.WORDS[:length], "[MASK]"]) for length in range(1, 21)]
    Path("new.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    files = ["--data.train_file=train.jsonl", "--data.validation_file=held.jsonl", "--data.predict_file=new.jsonl"]
    return tiny.arguments(recipe, *files, accelerator="hpu")


def diffusion_recipe(_):
    pipelines.tiny("sd").save_pretrained("tiny")
    Path("new.jsonl").write_text("".join(json.dumps({"prompt": "a cat " * count}) + "\n" for count in range(1, 20)))
    options = ["--model.model_name_or_path=tiny", "--model.num_inference_steps=7", "--model.height=16"]
    return [*options, "--model.width=16", "--data.batch_size=2", "--data.predict_file=new.jsonl"]


def llm_recipe(_):
    tiny_llm.save()
    tiny_llm.write_texts("train.jsonl", "text", 40)
    tiny_llm.write_texts("new.jsonl", "prompt", 20)
    files = ["--data.train_file=train.jsonl", "--data.predict_file=new.jsonl", "--data.max_length=16"]
    return [*files, "--model.model_name_or_path=tiny", "--model.max_new_tokens=12", "--data.batch_size=2"]


RECIPES = {"bert": text_recipe, "t5": text_recipe, "llm": llm_recipe, "stable_diffusion": diffusion_recipe}


@pytest.mark.parametrize("stage", ["fit", "predict"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_is_clean_and_leaves_no_run(recipe, stage, tmp_path, monkeypatch, capfd):
    """In lazy mode, which has every rule of eager mode and more."""
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("HF_HOME", str(tmp_path / "tmp"))
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "tmp")
    options = RECIPES[recipe](recipe)
    before = set(Path().iterdir())
    capfd.readouterr()
    module = f"lightning_hpu_recipes.{recipe}"
    steps = 5 if stage == "fit" else 2  # predicting passes through the model many times in a step
    status = _command.main(["check", "--json", "--lazy", f"--steps={steps}", "-m", module, stage, *options, _NO_SANITY])
    report = json.loads(capfd.readouterr().out)
    assert (status, report["findings"]) == (0, []), str(report["findings"])
    assert report["steps"]["training" if stage == "fit" else stage] == steps
    assert set(Path().iterdir()) == before
