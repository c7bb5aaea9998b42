import json
import re
import resource
import runpy
import shlex
import sys
from pathlib import Path

import pytest

from lightning_hpu import _command
from tests.check import scripts
from tests.processes import finish, fork_ranks, start

MLP = """\
import sys, lightning as L, torch
from torch import nn

class Model(L.LightningModule):
    def configure_model(self):
        self.net = nn.Sequential(*(nn.Sequential(nn.Linear({width}, {width}, bias=False), nn.GELU()) for _ in range(8)))

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

    def on_train_end(self):
        self.peak = torch.hpu.max_memory_allocated()

model = Model()
options = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, max_steps=3)
trainer = L.Trainer(accelerator="hpu", strategy="{strategy}", devices={devices}, **options)
trainer.fit(model, iter([torch.empty({batch}, {width}).fill_(1)] * 3))
"""


@pytest.fixture
def estimate(capfd):
    def run(width=256, batch=512, strategy="hpu_single", devices=1):
        Path("train.py").write_text(MLP.format(width=width, batch=batch, strategy=strategy, devices=devices))
        assert _command.main(["estimate", "--json", "train.py"]) == 0
        return json.loads(capfd.readouterr().out)

    return run


def test_the_counts_are_those_of_arithmetic(estimate):
    result, weights = estimate(strategy="hpu_fast_ddp", devices=8), 8 * 256 * 256
    # The first layer's input needs no gradient.
    assert result["per_step"]["matrix_flops"] == 2 * 512 * (3 * weights - 256 * 256)
    assert result["per_step"]["collective_bytes"] == pytest.approx(4 * weights, rel=0.001)
    memory = result["memory"]
    assert (memory["weights"], memory["gradients"], memory["optimizer"]) == (4 * weights, 4 * weights, 8 * weights)
    assert "estimate" in result["estimate"]
    for card in result["cards"].values():
        low, high = card["step_seconds_range"]
        assert (low < card["step_seconds"] < high, card["fits"], card["bound_by"]) == (True, True, "host")


@pytest.mark.parametrize(
    "strategy",
    ["hpu_single", "hpu_fast_ddp", "hpu_fsdp"]
    + [
        pytest.param(name, marks=pytest.mark.slow) for name in ("hpu_ddp", *(f"hpu_deepspeed_stage_{n}" for n in "123"))
    ],
)
def test_memory_is_within_a_tenth_of_the_emulators_peak(strategy, estimate):
    devices = 1 if strategy == "hpu_single" else 2
    estimated = estimate(strategy=strategy, devices=devices)["cards"]["gaudi2"]["memory_bytes"]
    measured = fork_ranks(lambda: runpy.run_path("train.py")["model"].peak, ranks=devices)[0]
    assert estimated == pytest.approx(measured, rel=0.1)


@pytest.mark.parametrize(
    ("step", "is_counted"),
    [("(batch @ batch.T).sum()", True), ("if (batch @ batch.T).sum() > 1:\n            print()", False)],
    ids=["a large product", "a branch on values"],
)
def test_validation_counts_towards_the_fit_or_a_note_says_that_it_does_not(step, is_counted, capfd):
    script, rows = MLP.format(width=8, batch=4, strategy="hpu_single", devices=1), 1 << 18
    script = script.replace(
        "def on_train_end", f"def validation_step(self, batch):\n        {step}\n\n    def on_train_end"
    )
    Path("train.py").write_text(script.replace("* 3))", f"* 3), iter([torch.empty({rows}, 8)]))"))
    assert _command.main(["estimate", "--json", "train.py"]) == 0
    result = json.loads(capfd.readouterr().out)
    assert result["stage"] == "training"
    assert result["validation_bytes"] == pytest.approx(4 * rows**2 * is_counted, rel=0.01)
    assert result["cards"]["gaudi3"]["fits"] != is_counted
    assert ("Validation needs 256" in str(result["cards"]["gaudi3"]["to_fit"])) == is_counted
    assert ("validation is not counted" in str(result["notes"])) != is_counted


def test_sharding_is_not_advised_against_temporaries_of_the_batch(capfd):
    script = MLP.format(width=8, batch=200_000, strategy="hpu_single", devices=1)
    Path("train.py").write_text(script.replace(".square().mean()", ".mean() + (batch @ batch.T).sum()"))
    assert _command.main(["estimate", "--json", "train.py"]) == 0
    assert json.loads(capfd.readouterr().out)["cards"]["gaudi2"]["to_fit"].startswith("Use a batch of 65536,")


def test_the_update_is_counted_as_its_launches_and_the_check_of_attention_has_no_verdict(capfd):
    script = MLP.format(width=64, batch=512, strategy="hpu_single", devices=1)
    attend = (
        "x = self.net(batch).view(16, 2, 16, 64)\n        return nn.functional.scaled_dot_product_attention(x, x, x)"
    )
    operators = []
    for options in ("", ", foreach=False"):
        text = script.replace("return self.net(batch)", attend).replace("parameters()", f"parameters(){options}")
        Path("train.py").write_text(text)
        assert _command.main(["estimate", "--json", "train.py"]) == 0
        output = capfd.readouterr()
        assert "without the fused kernel" not in output.err
        operators.append(json.loads(output.out)["per_step"]["operators"])
    assert operators[1] - operators[0] == 8 * 8 - 1  # the loop has eight operators for each of eight weights


def test_fast_ddp_moves_few_bytes_and_holds_little_beyond_weights_gradients_and_moments(capfd):
    script = MLP.format(width=1024, batch=1, strategy="hpu_fast_ddp", devices=8).replace("range(8)", "range(64)")
    Path("train.py").write_text(script.replace("max_steps=3", "max_steps=3, gradient_clip_val=1"))
    assert _command.main(["estimate", "--json", "train.py"]) == 0
    result, weights = json.loads(capfd.readouterr().out), 64 * 1024 * 1024
    passes, packing, clipping, update = 12, 8, 12, 28
    assert result["per_step"]["bytes_moved"] / weights == pytest.approx(passes + packing + clipping + update, abs=0.1)
    assert sum(result["memory"][part] for part in ("weights", "gradients", "optimizer", "activations")) < 16.8 * weights


def test_the_verdict_says_if_unfreezing_would_no_longer_fit(estimate, capfd):
    unfrozen = estimate(width=32768, batch=2)["cards"]["gaudi2"]["memory_bytes"] / 2**30
    script = MLP.format(width=32768, batch=2, strategy="hpu_single", devices=1)
    frozen = "self.net[:-1].requires_grad_(False)\n        return torch.optim"
    Path("train.py").write_text(script.replace("return torch.optim", frozen))
    assert _command.main(["estimate", "train.py"]) == 0
    pattern = r"It fits as long as its frozen weights stay frozen. Training them too takes about ([\d.]+) GB"
    sizes = re.findall(pattern, " ".join(capfd.readouterr().out.split()))
    assert list(map(float, sizes)) == pytest.approx([unfrozen] * 2, rel=0.1)


def test_the_change_that_is_named_makes_a_script_fit(estimate):
    card = estimate(width=4096, batch=1 << 19)["cards"]["gaudi2"]
    assert (card["fits"], card["to_fit"]) == (False, "Use a batch of 262144, with `accumulate_grad_batches=2`.")
    assert estimate(width=4096, batch=262144)["cards"]["gaudi2"]["fits"]
    card = estimate(width=40_000, batch=8)["cards"]["gaudi2"]
    assert card["to_fit"] == 'Shard with `strategy="hpu_fsdp"` or `"hpu_deepspeed_stage_3"`. Use 4 cards.'
    assert estimate(width=40_000, batch=8, strategy="hpu_fsdp", devices=4)["cards"]["gaudi2"]["fits"]
    # The gradients take 15 GB here, and `zero_grad` frees them while the batch's activations are held.
    card = estimate(width=22_000, batch=1 << 16, strategy="hpu_fast_ddp", devices=2)["cards"]["gaudi2"]
    size = int(card["to_fit"].removeprefix("Use a batch of ").partition(",")[0])
    assert estimate(width=22_000, batch=size, strategy="hpu_fast_ddp", devices=2)["cards"]["gaudi2"]["fits"]


@pytest.mark.parametrize(
    "step",
    [
        "if loss > 1:  # here\n    loss = loss / 2",
        "if loss.isnan() or loss > 1:  # here\n    loss = loss / 2",
        "if self.training and loss.item() > 1: loss = loss / 2  # here",
        "loss = logits[logits > 0].sum()  # here",
    ],
)
def test_a_script_that_steers_by_values_is_told_its_line(step, capfd):
    line = scripts.write(step=step)
    assert _command.main(["estimate", "train.py"]) == 2
    assert f"train.py:{line}: `" in capfd.readouterr().err


# Each would end the script if it took the blanks for values. The mask of `wide` is too large to be computed.
GUARDS = """\
import math
wide, ratio = loss.expand(1 << 25), (loss * 0) / (loss * 0)
if torch.isnan(ratio):  # passed
    raise RuntimeError
assert torch.isfinite(wide).all(), "not finite"  # passed
if math.isnan(ratio.item()) or not np.isfinite(float(ratio)):  # passed
    return 1 / 0
is_bad = ~ratio.isfinite() | (wide.isinf().sum() > 0) | (wide.float().isinf().int().sum() > 0)
if is_bad.item():  # passed
    return 1 / 0
if self.training and not (wide > 1e9).all():  # passed
    print("too small")
    raise ValueError
assert 0 < ratio.item() < 100  # passed
assert torch.allclose(wide, wide + 1)  # passed
torch.distributions.Normal(logits, logits * 0)  # passed
if np.isnan(ratio.detach().cpu().numpy()):  # passed
    return 1 / 0
if batch_idx % 2 == 0: value = 1 / (wide > 1e9).sum().item()  # made up
value = math.log(loss.item()) if self.training else None  # made up"""


def test_guards_are_passed_and_named_and_the_step_goes_on(capfd):
    results = []
    for step in ("", GUARDS):
        scripts.write(step=step)
        assert _command.main(["estimate", "--json", "train.py"]) == 0
        results.append(json.loads(capfd.readouterr().out))
    assert results[1]["per_step"]["matrix_flops"] == results[0]["per_step"]["matrix_flops"]
    lines = list(enumerate(Path("train.py").read_text().splitlines(), 1))
    assert not [note for note in results[0]["notes"] if "assumed" in note or "made up" in note]
    passed, made_up = (note for note in results[1]["notes"] if note not in results[0]["notes"])
    for note, word, mark in ((passed, "assumed", "# passed"), (made_up, "made up", "# made up")):
        places = ", ".join(f"train.py:{number}" for number, line in lines if line.endswith(mark))
        assert (word in note, note.rpartition(": ")[2]) == (True, f"{places}.")


LOOP = """\
import lightning as L, torch
fabric, net = L.Fabric(devices=1), torch.nn.Linear(4, 4)
net, optimizer = fabric.setup(net, torch.optim.AdamW(net.parameters()))
for step in range(5):
    loss = net(torch.ones(2, 4, device=fabric.device)).sum()
    assert step != {failing}
    fabric.backward(loss)
    optimizer.step()
"""


@pytest.mark.parametrize("failing", [0, 1])
def test_an_error_within_a_training_step_leaves_no_estimate(failing, capfd):
    line = scripts.write(step=f"assert batch_idx != {failing}  # here")
    Path("loop.py").write_text(LOOP.format(failing=failing))
    for script, place in (("train.py", line), ("loop.py", 6)):
        assert _command.main(["estimate", script]) == 2
        assert f"{script}:{place}: the script ended with AssertionError" in capfd.readouterr().err


def test_an_error_after_training_is_named_beside_the_estimate(capfd):
    line = scripts.write(validation="raise KeyError('planted')  # here")
    assert _command.main(["estimate", "--json", "train.py"]) == 0
    last = json.loads(capfd.readouterr().out)["notes"][-1]
    assert last.endswith(f"train.py:{line}: the script ended with KeyError: 'planted'")


@pytest.mark.parametrize(("mode", "switch"), [("--eager", "torch_compile"), ("--lazy", "use_fused_clip_norm")])
def test_the_line_to_paste_keeps_the_mode_and_the_results_and_leaves_nothing_to_advise(mode, switch, capfd):
    Path("train.py").write_text(MLP.format(width=8, batch=4, strategy="hpu_single", devices=1))
    assert _command.main(["estimate", mode, "train.py", "two words"]) == 0
    line = next(line for line in capfd.readouterr().out.splitlines() if line.startswith("    lightning-hpu run "))
    _, _, advised_mode, _, switches, *_ = shlex.split(line)
    assert (advised_mode, list(json.loads(switches))) == (mode, [switch])
    assert shlex.split(line)[-2:] == ["train.py", "two words"]
    assert _command.main(["estimate", "--json", *shlex.split(line)[2:]]) == 0
    assert json.loads(capfd.readouterr().out)["cards"]["gaudi2"]["to_paste"] == []


def test_a_script_with_switches_of_its_own_is_given_the_strategys_argument(capfd):
    script = "from lightning_hpu import *\n" + MLP.format(width=8, batch=4, strategy="", devices=1)
    argument, options = "gaudi_config=GaudiConfig(max_hpu_graphs=5)", []
    pasted = []
    for _ in range(2):
        Path("train.py").write_text(script.replace('strategy=""', f"strategy=SingleHPUStrategy({argument})"))
        assert _command.main(["estimate", "--json", *(options or ["train.py"])]) == 0
        pasted.append(json.loads(capfd.readouterr().out)["cards"]["gaudi2"]["to_paste"])
        argument, options = pasted[0][0], shlex.split(pasted[0][1])[2:]
    assert "max_hpu_graphs=5" in argument
    assert (options, pasted[1]) == (["--eager", "train.py"], [])


def test_an_installed_model_passes_its_guards_and_its_other_branches_are_named(capfd, monkeypatch):
    step = """loss = self.net(batch).square().mean()
        assert loss > 1e9
        if loss > 1:
            loss = loss[loss > 2]
        return loss"""
    script = MLP.format(width=128, batch=128, strategy="hpu_single", devices=1)
    Path("site-packages").mkdir()
    Path("site-packages/models.py").write_text(script.replace("return self.net(batch).square().mean()", step))
    Path("train.py").write_text("import models")
    monkeypatch.syspath_prepend("site-packages")
    assert _command.main(["estimate", "--json", "train.py"]) == 0
    passed, undecided, *_ = json.loads(capfd.readouterr().out)["notes"]
    assert (passed.endswith("pass: models.py:10."), undecided.endswith("differ: models.py:11.")) == (True, True)


BERT_LARGE = """\
import lightning as L, torch, transformers as T

class Model(L.LightningModule):
    def configure_model(self):
        sizes = dict(hidden_size=1024, num_hidden_layers=24, num_attention_heads=16, intermediate_size=4096)
        self.model = T.BertForMaskedLM(T.BertConfig(**sizes))

    def training_step(self, tokens):
        return self.model(tokens, labels=tokens).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

L.Trainer(precision="bf16-mixed").fit(Model(), iter(torch.randint(30000, (3, 64, 512))))
"""


@pytest.mark.slow
def test_bert_large_takes_little_of_the_hosts_memory():
    def run():
        output = finish(start(sys.executable, "-m", "lightning_hpu_command", "estimate", "train.py"))
        return output, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss

    Path("train.py").write_text(BERT_LARGE)
    ((output, kilobytes),) = fork_ranks(run, ranks=1)
    assert output.count("It fits.") == 2
    assert kilobytes < 4_000_000


def test_the_one_time_check_of_fused_attention_is_no_work_of_a_step(capfd):
    Path("attend.py").write_text(
        "import lightning as L, torch\n"
        "class Model(L.LightningModule):\n"
        "    def predict_step(self, x):\n"
        "        torch.nn.functional.scaled_dot_product_attention(x, x, x)\n"
        "L.Trainer(accelerator='hpu', devices=1, logger=False).predict(Model(), iter([torch.ones(2, 4, 64, 16)]))\n"
    )
    assert _command.main(["estimate", "--json", "attend.py"]) == 0
    assert json.loads(capfd.readouterr().out)["per_step"]["matrix_flops"] == 4 * 2 * 4 * 64 * 64 * 16


def test_a_model_so_small_that_its_operators_really_run(estimate):
    """The host's GELU allocates through oneDNN."""
    assert estimate(width=8, batch=4)["per_step"]["matrix_flops"] == 2 * 4 * (3 * 8 - 1) * 8 * 8
