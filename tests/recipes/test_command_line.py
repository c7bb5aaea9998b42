import json
import sys
from pathlib import Path

import pytest
import torch
import yaml
from transformers import AutoModelForMaskedLM, AutoTokenizer, T5Config, T5ForConditionalGeneration

import lightning_hpu_recipes
from lightning_hpu._core import config
from lightning_hpu_recipes.bert import BertModule
from lightning_hpu_recipes.common.cli import RecipeCLI
from lightning_hpu_recipes.common.cli.predictions import PredictionFile
from lightning_hpu_recipes.common.cli.presets import read_presets
from lightning_hpu_recipes.common.errors import RecipeError
from tests.processes import fork_ranks, python
from tests.recipes import tiny

PRESETS = {
    (recipe, name): preset
    for recipe in tiny.CLASSES
    for name, preset in read_presets(Path(lightning_hpu_recipes.__file__).with_name(recipe) / "presets.yaml").items()
}


def fit(*more):
    return tiny.run(
        "bert", "fit", *tiny.arguments("bert", "--data.train_file=train.jsonl", "--trainer.max_steps=8", *more)
    )


@pytest.fixture
def bert():
    tiny.make_model("bert")
    tiny.make_data("bert", 12)


@pytest.mark.slow
def test_the_demo_learns_on_two_cards_without_a_network():
    Path("gaudi_config.json").write_text('{"use_hpu_graphs": true, "use_fused_adam": true}')
    settings = "--emulate", "2", "--lazy", "--gaudi-config", "gaudi_config.json"
    short = "--trainer.max_steps=12", "--model.warmup_steps=0", "--data.hold_out=0.01", "--data.batch_size=8"
    output = python(
        "-m", "lightning_hpu_recipes.bert", "fit", "--preset=demo", *settings, *short, env={"HF_HUB_OFFLINE": "1"}
    )
    metrics = tiny.metrics("runs/bert-1")
    assert metrics["val_loss"] < metrics["val_loss_before"] - 0.5
    expected = {"devices": 2, "emulated": True, "mode": "lazy", "precision": "bf16-mixed", "steps": 12}
    assert expected.items() <= metrics.items()
    assert {"samples_per_second", "compile_seconds", "peak_memory_gb", "torch_version"} <= metrics.keys()
    assert all(words in output for words in ("emulating 2", "Epoch 0", "val_loss_before", "Emulated: "))
    model, tokenizer = (kind.from_pretrained("runs/bert-1/model") for kind in (AutoModelForMaskedLM, AutoTokenizer))
    assert model(**tokenizer("the [MASK] object", return_tensors="pt")).logits.shape == (1, 5, 4000)
    assert "train_loss" in Path("runs/bert-1/logs/csv/version_0/metrics.csv").read_text()
    assert list(Path("runs/bert-1/logs/tensorboard").glob("*/events.*"))


def test_a_bad_file_is_one_line_before_any_model_loads(monkeypatch):
    Path("a.csv").write_text("title\ntext\nwords\n")
    monkeypatch.setattr(BertModule, "build_model", None)
    monkeypatch.setattr(sys, "argv", ["bert", "fit", "--data.train_file=a.csv"])
    with pytest.raises(SystemExit, match=r"^error: a.csv: the header is on line 2. Pass `--data.skip_rows 1`.$"):
        RecipeCLI.main(*tiny.CLASSES["bert"])
    assert not Path("runs").exists()


def test_a_models_own_code_runs_only_when_asked(bert, monkeypatch):
    Path("tiny/own.py").write_text("open('ran', 'w')\nraise OSError('it ran')")
    Path("tiny/config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(Path("modules").absolute()))
    monkeypatch.setattr(sys, "argv", ["bert", "fit", *tiny.arguments("bert", "--data.train_file=train.jsonl")])
    with pytest.raises(SystemExit, match=r"--model.trust_remote_code true"):
        RecipeCLI.main(*tiny.CLASSES["bert"])
    assert not Path("ran").exists()
    with pytest.raises(OSError, match="it ran"):
        fit("--model.trust_remote_code=true")


def test_results_are_overwritten_only_when_asked(bert):
    fit()
    fit("--model.learning_rate=0")
    first, second = tiny.metrics("runs/bert-1"), tiny.metrics("runs/bert-2")
    assert second["val_loss"] == second["val_loss_before"] == first["val_loss_before"] != first["val_loss"]
    with pytest.raises(RecipeError, match=r"--resume.*--overwrite"):
        fit("--output_dir=runs/bert-2")
    assert tiny.metrics("runs/bert-2") == second
    fit("--output_dir=runs/bert-2", "--overwrite")
    assert tiny.metrics("runs/bert-2")["val_loss"] == first["val_loss"]
    with pytest.raises(RecipeError, match="earlier run"):
        tiny.run("bert", "fit", "--config=runs/bert-2/config.yaml", "--output_dir=runs/bert-2")


def test_training_needs_no_validation_data(bert):
    fit("--data.hold_out=0")
    assert tiny.metrics("runs/bert-1")["steps"] == 8
    assert "val_loss" not in tiny.metrics("runs/bert-1")


def test_later_commands_add_to_a_run_and_a_checkpoint_needs_no_other_option():
    tiny.make_data("bert", 12)
    options = "--data.train_file=train.jsonl", "--data.max_length=24", "--data.vocab_size=60", "--trainer.max_steps=2"
    tiny.run("bert", "fit", *options, "--model.config={num_hidden_layers: 1}", "--output_dir=out")
    trained, checkpoint = tiny.metrics("out"), "--ckpt_path=out/checkpoints/last.ckpt"
    tiny.run("bert", "validate", checkpoint, "--output_dir=out")
    Path("train.jsonl").unlink()
    Path("ask.txt").write_text("w1 [MASK] w3\n[MASK] w2 [MASK]\n")
    tiny.run("bert", "predict", checkpoint, "--data.predict_file=ask.txt", "--output_dir=out")
    assert trained.items() <= tiny.metrics("out").items()
    assert tiny.metrics("out")["validate_val_loss"] == pytest.approx(trained["val_loss"])
    assert [len(row["prediction"].split()) for row in tiny.predictions("out")] == [1, 2]
    with pytest.raises(RecipeError, match=r"predictions\.jsonl"):
        tiny.run("bert", "predict", checkpoint, "--data.predict_file=ask.txt", "--output_dir=out")
    exported = AutoModelForMaskedLM.from_pretrained("out/model").state_dict()
    torch.testing.assert_close(
        BertModule.load_from_checkpoint("out/checkpoints/last.ckpt").model.state_dict(), exported
    )


def test_users_text_stays_text_in_options_and_the_printed_config_shows_the_preset(capsys):
    with pytest.raises(SystemExit):
        tiny.run("t5", "fit", "--preset=t5-3b", "--data.prefix", "tl;dr: ", "--data.text_column=007", "--print_config")
    data = yaml.safe_load(capsys.readouterr().out)["data"]
    assert (data["prefix"], data["text_column"], data["summary_column"]) == ("tl;dr: ", "007", "highlights")


def test_predictions_survive_a_cut_line_and_come_in_input_order():
    PredictionFile(Path("predictions.jsonl"), resume=False).add({2: {"prediction": "é\u2028"}})
    with Path("predictions.partial").open("a") as file:
        file.write('[1, {"predi')
    file = PredictionFile(Path("predictions.jsonl"), resume=True)
    assert file.done == {2}
    file.add({1: {"prediction": "b\nc"}, 0: {"prediction": "a"}})
    file.finish()
    assert [row["prediction"] for row in tiny.predictions(".")] == ["a", "b\nc", "é\u2028"]


@pytest.mark.parametrize(("recipe", "name"), [key for key, preset in PRESETS.items() if preset.published])
def test_published_presets_build_and_emulated_runs_get_no_comparison(recipe, name, monkeypatch):
    sizes = {"d_model": 1024, "d_kv": 128, "d_ff": 16384, "num_layers": 24, "num_heads": 32}
    monkeypatch.setattr("transformers.AutoConfig.from_pretrained", lambda *_, **__: T5Config(**sizes))
    monkeypatch.setattr(
        "transformers.AutoModelForSeq2SeqLM.from_pretrained",
        lambda *_, **__: T5ForConditionalGeneration(T5Config(**sizes)),
    )
    monkeypatch.setattr(RecipeCLI, "_run_subcommand", lambda *_: None)
    preset = PRESETS[recipe, name]

    def build():
        cli = tiny.run(recipe, "fit", f"--preset={name}")
        assert (cli.trainer.strategy.strategy_name, cli.trainer.num_devices) == ("hpu_fast_ddp", 8)
        switches = cli.trainer.strategy.gaudi_config
        assert switches.use_fused_adam and switches.use_hpu_graphs and switches.pipelining_fwd_bwd
        assert not [key for key in cli.report().metrics(cli.trainer, preset) if "published" in key]
        monkeypatch.setattr("lightning_hpu.emulator.is_active", lambda: False)
        assert json.dumps(cli.report().metrics(cli.trainer, preset)).count("published_samples_per_second") >= 1
        with torch.device("meta"):
            parameters = cli.model.build_model().named_parameters()
        return sum(parameter.numel() for name, parameter in parameters if ".layer." in name)

    monkeypatch.delenv(config.VARIABLE)
    assert fork_ranks(build, cards=8, lazy=True) == [pytest.approx({"bert": 85e6, "t5": 2.82e9}[recipe], rel=0.01)]


@pytest.mark.hpu(env={config.VARIABLE: None})
def test_the_switches_are_the_recommended_ones_unless_a_config_is_given(bert, monkeypatch):
    def compiles(*words):
        cli = tiny.run("bert", "fit", *tiny.arguments("bert", *words, accelerator="hpu"))
        return cli.trainer.strategy.gaudi_config.torch_compile

    monkeypatch.setattr(RecipeCLI, "_run_subcommand", lambda *_: None)
    Path("plain.json").write_text("{}")
    strategy = "--trainer.strategy=SingleHPUStrategy"
    assert compiles() is True
    assert compiles(strategy, "--trainer.strategy.gaudi_config=null") is True
    assert compiles(strategy, "--trainer.strategy.gaudi_config=plain.json") is False
    monkeypatch.setenv(config.VARIABLE, "{}")
    assert compiles() is False
