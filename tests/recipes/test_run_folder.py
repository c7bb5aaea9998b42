"""A run folder is never left worse than it was."""

import os
import resource
import signal
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_hpu_recipes.common.cli import RecipeCLI, claims
from lightning_hpu_recipes.common.errors import RecipeError
from tests.models import trainer
from tests.processes import fork_ranks
from tests.recipes import tiny


class Poison(Callback):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        if trainer.global_step == 3:
            next(module.parameters()).grad.fill_(torch.nan)


class Terminate(Callback):
    def on_predict_batch_start(self, trainer, module, batch, index):
        Path(f"batch-{len(module.datamodule.finished)}-{index}").touch()
        if index == 1 and not module.datamodule.finished:
            os.kill(os.getpid(), signal.SIGTERM)


@pytest.fixture(autouse=True)
def t5():
    tiny.make_model("t5")
    tiny.make_data("t5", 12)


def fit(*more):
    words = "--data.train_file=train.jsonl", "--trainer.max_steps=2", "--model.rouge=false", "--output_dir=out"
    return tiny.run("t5", "fit", *tiny.arguments("t5", *words, *more))


def contents():
    return {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file() and "logs" not in path.parts}


def test_a_weight_that_is_not_finite_ends_the_run_and_the_last_checkpoint_stays():
    with pytest.raises(RecipeError, match="not finite after 4 steps"):
        fit("--trainer.max_steps=6", "--save_every_n_steps=2", f"--trainer.callbacks+={__name__}.Poison")
    assert torch.load("out/checkpoints/last.ckpt")["global_step"] == 2
    assert not Path("out/model").exists()


def test_a_refused_command_changes_nothing():
    fit()
    before = contents()
    with pytest.raises(RecipeError):
        fit("--overwrite", "--data.tokenizer_name_or_path=tiny", "--model.model_name_or_path=out/checkpoints")
    with pytest.raises(ValueError, match="Resume with the same settings"):
        fit("--resume", "--trainer.max_steps=4", "--data.batch_size=3")
    with pytest.raises(RecipeError, match=r"had `--data\.prefix"):
        fit("--resume", "--data.prefix=w1")
    tiny.make_data("t5", 13)
    with pytest.raises(RecipeError, match="other training data"):
        fit("--resume")
    assert contents() == before


def test_a_replaced_model_is_kept_whole_if_it_holds_the_users_own_files():
    fit()
    fit("--overwrite")
    assert not list(Path("out").glob("model.*"))
    for number, words in enumerate([("--resume", "--trainer.max_steps=3"), ("--overwrite",)], start=1):
        Path("out/model/.git").mkdir()
        Path("out/model/.git/HEAD").write_text(f"version {number}")
        weights = Path("out/model/model.safetensors").read_bytes()
        with pytest.warns(UserWarning, match=rf"kept as out/model\.earlier-{number}, since it holds \.git,"):
            fit(*words)
        assert Path(f"out/model.earlier-{number}/.git/HEAD").read_text() == f"version {number}"
        assert Path(f"out/model.earlier-{number}/model.safetensors").read_bytes() == weights
        assert Path("out/model/model.safetensors").read_bytes() != weights


@pytest.mark.parametrize("recipe", ["t5", "bert"])  # BERT's default has no name
def test_the_default_models_results_stay_out_of_a_trained_models_folder(recipe):
    fit()
    before = contents()
    with pytest.raises(RecipeError, match=r"would use .*`--model\.model_name_or_path out/model`"):
        tiny.run(recipe, "test", "--data.test_file=train.jsonl", "--output_dir=out")
    assert contents() == before


def test_a_new_learning_rate_takes_effect_on_resuming():
    fit()
    assert fit("--resume", "--trainer.max_steps=4", "--model.learning_rate=1e-3").trainer.optimizers[0].param_groups[0][
        "lr"
    ] == pytest.approx(1e-3)


def test_a_checkpoint_that_cannot_be_written_or_is_damaged_is_named():
    done, path = fit().trainer, Path("out/checkpoints/last.ckpt")
    whole = path.read_bytes()

    def on_a_full_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (9000, -1))
        with pytest.raises(OSError, match=r"last\.ckpt cannot be written: File too large"):
            done.save_checkpoint(path)

    fork_ranks(on_a_full_disk, cards=0)
    assert path.read_bytes() == whole
    middle = len(whole) // 2
    for content, cause in (
        (whole[:middle], "cut short"),
        (whole[:middle] + b"x" * 512 + whole[middle + 512 :], "damaged"),
    ):
        path.write_bytes(content)
        with pytest.raises(RecipeError, match=cause):
            fit("--resume")


def test_two_colons_are_part_of_a_name():
    Path("a").write_text("notes")
    fit("--output_dir=a::b")
    assert fit("--output_dir=a::b", "--resume", "--trainer.max_steps=3").trainer.global_step == 3
    assert Path("a").read_text() == "notes"


def test_two_jobs_never_share_a_folder(monkeypatch):
    monkeypatch.delenv("LOCAL_RANK", raising=False)

    def other_job():
        with claims.new_run_folder("t5") as folder, pytest.raises(RecipeError, match="Another job"):
            fit()
        return folder.name

    Path("out").mkdir()
    with claims.new_run_folder("t5") as folder, claims.locked(Path("out")):
        assert [folder.name, *fork_ranks(other_job, cards=0, env={"LIGHTNING_HPU_JOB": None})] == ["t5-1", "t5-2"]


def test_predict_stops_on_sigterm_and_resumes_only_the_same_job():
    def predict(*more):
        words = "--data.predict_file=train.jsonl", "--output_dir=out", "--data.keep_columns=[summary]", *more
        tiny.run("t5", "predict", *tiny.arguments("t5", *words))

    predict("--output_dir=whole")
    with pytest.raises(SIGTERMException):
        predict(f"--trainer.callbacks+={__name__}.Terminate")
    with pytest.raises(RecipeError, match="max_new_tokens"):
        predict("--resume", "--model.max_new_tokens=5")
    tiny.make_data("t5", 12, "other.jsonl")
    with pytest.raises(RecipeError, match="another input"):
        predict("--resume", "--data.predict_file=other.jsonl")
    predict("--resume")
    assert len(list(Path().glob("batch-*"))) == 6
    assert tiny.predictions("out") == tiny.predictions("whole")
    assert [row["summary"] for row in tiny.predictions("out")] == [row["summary"] for row in tiny.make_data("t5", 12)]


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("--data.batch_size=1000000000000", "at most 65,536"),
        ("--trainer.accumulate_grad_batches=0", "at least 1"),
        ("--model.learning_rate=.nan", "finite"),
        pytest.param(f"--model.generation={'{a: ' * 5000}1{'}' * 5000}", "nested more than", id="nesting"),
        ("--data.batchsize=1", "Did you mean `--data.batch_size`"),
        ("--learning_rate=1", "Did you mean `--model.learning_rate`"),
        ("--model.model_name_or_path=./none", "no such folder"),
        ("--model.model_name_or_path=run", "Give its model, run/model"),
        ("--model.model_name_or_path=not a name", "Check the spelling"),
        ("--ckpt_path=none.ckpt", "no such checkpoint"),
    ],
    ids=lambda text: text[:30],
)
def test_a_mistake_gets_one_line(word, message, monkeypatch):
    Path("run/model").mkdir(parents=True)
    monkeypatch.setattr(sys, "argv", ["t5", "fit", *tiny.arguments("t5", "--data.train_file=train.jsonl", word)])
    with pytest.raises(SystemExit, match=f"^error: [^\n]*{message}[^\n]*$"):
        RecipeCLI.main(*tiny.CLASSES["t5"])


def test_help_opens_with_one_screen_and_an_idle_option_is_named(capsys):
    with pytest.raises(SystemExit):
        tiny.run("t5", "fit", "--help")
    screen = capsys.readouterr().out.partition("For all of them")[0]
    assert "--data.train_file" in screen
    assert screen.count("\n") < 24
    with pytest.warns(match=r"`--data\.predict_file` has no effect on `fit`"):
        fit("--data.predict_file=train.jsonl")


def test_a_preset_leaves_its_data_set_out_for_the_users_own_file():
    words = "--preset=t5-3b", "--data.text_column=text", "--data.summary_column=summary", "--trainer.strategy=auto"
    assert fit(*words).options.data.dataset_name is None


def test_paths_serve_as_arguments():
    module_class, data_class = tiny.CLASSES["t5"]
    module, made = module_class(Path("tiny"), rouge=False), trainer("cpu", max_steps=1)
    made.fit(module, data_class(train_file=Path("train.jsonl")))
    made.save_checkpoint("paths.ckpt")
    module.export("exported")
    assert torch.load("paths.ckpt", weights_only=True)["datamodule_hyper_parameters"]["train_file"] == "train.jsonl"
    assert Path("exported/config.json").exists()


@pytest.mark.parametrize("strategy", ["ddp_fork", "ddp_spawn"])
def test_ranks_that_would_keep_their_scores_are_refused_before_training(strategy):
    with pytest.raises(RecipeError, match=r"`--trainer\.strategy ddp`"):
        fit(f"--trainer.strategy={strategy}", "--trainer.devices=2")
    assert not Path("out").exists()
