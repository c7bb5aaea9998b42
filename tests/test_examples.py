import json
import math
import runpy
import sys
from pathlib import Path

import lightning as L
import pytest
import torch
import transformers.models.bert.modeling_bert  # so that each fork need not import it
from torch.nn.utils import parameters_to_vector

import lightning_hpu_recipes.common.cli  # noqa: F401
from tests.processes import ROOT, fork_ranks
from tests.recipes import tiny

EXAMPLES = ROOT / "examples"
TINY_BERT = (
    "--model.config={num_hidden_layers: 1, hidden_size: 16, num_attention_heads: 2, intermediate_size: 16}",
    *("--data.train_file=text.txt", "--data.vocab_size=60", "--data.max_length=16", "--data.batch_size=4"),
)


def write_text():
    Path("text.txt").write_text("".join(f"the cat {n} sat on mat {n % 7} all day long\n" for n in range(200)))


def run(path, *arguments):
    sys.argv = [str(path), *arguments]
    return runpy.run_path(str(path), run_name="__main__")


@pytest.mark.hpu
def test_two_lines_move_a_script_to_gaudi():
    script = run(EXAMPLES / "from_cuda.py")
    assert script["trainer"].strategy.root_device.type == "hpu"
    assert script["trainer"].callback_metrics["accuracy"] > 0.95
    lines = (EXAMPLES / "from_cuda.py").read_text().split('"""')[2].splitlines()
    assert sum("hpu" in line for line in lines) == 2


def test_the_gan_learns_and_its_ranks_agree():
    def train():
        model = run(EXAMPLES / "gan.py")["model"]
        return parameters_to_vector(model.parameters()).tolist(), model(1000).mean(0).tolist()

    (weights, centre), (other_weights, _) = fork_ranks(train, ranks=2)
    assert weights == other_weights
    assert centre == pytest.approx([2, -1], abs=0.4)


@pytest.mark.hpu(env={"LIGHTNING_HPU_GAUDI_CONFIG": "{}"})  # compiling is slow
def test_the_subclassed_recipe_trains_with_its_own_loss():
    def fit(path, folder, *arguments):
        options = ("--trainer.max_steps=3", "--model.learning_rate=0.01", f"--output_dir={folder}")
        run(path, "fit", *TINY_BERT, *options, *arguments)
        return json.loads(Path(folder, "metrics.json").read_text())["val_loss"]

    write_text()
    Path("stock.py").write_text('import runpy\nrunpy.run_module("lightning_hpu_recipes.bert", run_name="__main__")')
    example = EXAMPLES / "custom_recipe.py"
    stock = fit("stock.py", "stock")
    assert fit(example, "off", "--model.z_loss=0") == pytest.approx(stock, abs=1e-6)
    assert fit(example, "on", "--model.z_loss=10") != pytest.approx(stock, abs=1e-4)
    assert torch.load(next(Path("on").rglob("*.ckpt")))["hyper_parameters"]["z_loss"] == 10


@pytest.mark.hpu
def test_the_bert_example_learns_and_validates(lazy):
    losses = []
    L.LightningModule.on_validation_end = lambda module: losses.append(module.trainer.callback_metrics["val_loss"])
    tiny.make_model("bert", positions=128)
    Path("text.txt").write_text("w1 w2 w3 w4 w5 w6 w7 w8\n" * 64)
    run(EXAMPLES / "bert.py", "text.txt", "--model=tiny", "--epochs=4", "--learning-rate=0.02")

    def chance_of_a_seen_word(folder):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        model = transformers.AutoModelForMaskedLM.from_pretrained(folder)
        chances = model(**tokenizer("w1 w2 [MASK] w4", return_tensors="pt")).logits[0, 3].softmax(0)
        return chances[tokenizer.convert_tokens_to_ids([f"w{number}" for number in range(1, 9)])].sum()

    assert chance_of_a_seen_word("tiny") < 0.25 and chance_of_a_seen_word("bert-tuned") > 0.9
    assert len(losses) == 1 + 4 and losses[-1] < math.log(8) + 0.5 < losses[0]  # the text has eight words
    assert len((EXAMPLES / "bert.py").read_text().splitlines()) < 80
