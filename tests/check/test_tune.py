import json
import math
import os
import random
import shlex
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from lightning_hpu import GaudiConfig, _command
from lightning_hpu._check.stopwatch import Lap, Stopwatch
from lightning_hpu._check.timing import Measurement
from lightning_hpu._core.parallel.refusals import REFUSALS
from lightning_hpu._core.processes import ProcessError, in_forks
from lightning_hpu._tune import agreement
from lightning_hpu._tune.report import Report, describe
from lightning_hpu._tune.search import Search, TrialError
from lightning_hpu._tune.trials import Trials, of_all_ranks
from tests.check import scripts

MODES = {"eager": 1.0, "eager torch_compile": 0.5, "lazy": 0.7, "lazy use_hpu_graphs": 0.4}
HANG = "hang"


class Card:
    """Runs of a script, on a clock of their own. `seconds` has the step of each mode, and the factor of each switch."""

    def __init__(self, seconds=None, *, jitter=0.0, noise=0.0, wrong=None, steps=math.inf, **facts):
        self.seconds, self.wrong = MODES | (seconds or {}), wrong or {}
        self.jitter, self.noise, self.steps, self.facts = jitter, noise, steps, facts
        self.now, self.trials = 0.0, []

    def measure(self, trial, limit):
        self.trials.append(trial)
        changes = {name: value for name, value in trial.switches.items() if value != getattr(GaudiConfig, name)}
        mode = " ".join([trial.mode, *(name for name in changes if name in ("torch_compile", "use_hpu_graphs"))])
        factors = [self.seconds.get(name, 1) for name in (mode, *changes)]
        if HANG in factors or limit < 10:
            self.now += limit
            raise TrialError("it did not finish")
        self.now += 10
        for factor in factors:
            if isinstance(factor, BaseException):
                raise factor
        draws = random.Random(f"{mode} {trial.is_disturbed}")
        steps = range(min(self.steps, trial.warmup_steps + trial.timed_steps))
        noise, error = self.noise * trial.has_dropout, self.wrong.get(mode, 1)
        losses = [[error * 2 * 0.97**step * draws.gauss(1, noise)] for step in steps]
        laps = [Lap(math.prod(factors) + self.jitter * lap, False) for lap in (0, 1, -1, 0, 9)]
        return Measurement(warmup_cost=3.0, laps=laps, losses=losses, config=changes, **self.facts)

    def search(self, budget=1000, mode=None):
        search = Search(self.measure, 5, 30, budget, lambda line: None, describe, mode, lambda: self.now)
        search.run()
        return search


def verdicts(search):
    return {row.candidate.name: str(row.failure or row.losses) for row in search.rows}


def test_the_fastest_mode_wins_and_keeps_each_further_switch_that_gains():
    card = Card({"use_fused_rms_norm": 0.9, "pipelining_fwd_bwd": 1.1, "use_fused_clip_norm": 0.99}, parts={"norms"})
    report = Report(card.search())
    assert report.config == {"use_hpu_graphs": True, "use_fused_rms_norm": True}
    assert len(card.trials) == 7  # the model has no attention and no experts
    assert "2.78 times as fast as plain eager" in str(report)
    assert "plain eager 3.0 s 1,000.00 +- 0.00 ms 0.00 MB reference" in " ".join(str(report).split())
    never = {"use_fused_adam", "autocast_policy", "non_blocking_data_copy"}
    assert not any(never & trial.switches.keys() for trial in card.trials)


def test_a_difference_within_the_spread_is_no_gain():
    close = {"eager torch_compile": 0.95, "lazy": 0.9, "lazy use_hpu_graphs": 0.85}
    assert Card(close, jitter=0.1).search().best.candidate.name == "plain eager"
    assert Card(close, jitter=0.01).search().best.candidate.name == "HPU graphs"


def test_a_crash_a_hang_and_wrong_losses_cost_one_row_each():
    card = Card({"lazy use_hpu_graphs": TrialError("it was killed"), "lazy": HANG}, wrong={"eager torch_compile": 1.01})
    search = card.search()
    assert list(verdicts(search).values()) == ["reference", "differ", "it did not finish", "it was killed"]
    assert (search.best.candidate.name, card.now) == ("plain eager", 250 + 4 * 10)
    assert Card(wrong={"lazy use_hpu_graphs": math.nan}).search().best.candidate.name == "compiled"


def test_dropout_leaves_a_script_tunable_and_hides_no_fault():
    search = Card(noise=0.1, wrong={"lazy use_hpu_graphs": 1.02}, parts={"dropout"}).search()
    assert list(verdicts(search).values()) == ["reference", "agree", "agree within noise", "differ"]
    assert search.best.candidate.name == "compiled"
    other_noise = Card(noise=0.1, wrong={"lazy use_hpu_graphs": 2}).search()
    assert other_noise.best.candidate.name == "compiled"
    assert "smaller fault would not show" in " ".join(str(Report(other_noise)).split())


def test_noise_alone_is_hardly_ever_taken_for_a_fault():
    draws = random.Random(0)
    for noise in (draws.uniform(0, 0.3) for _ in range(200)):
        first, second, third = ([[draws.gauss(1, noise)] for _ in range(35)] for _ in range(3))
        assert agreement.agree(third, first, "32-true", second)
        assert not agreement.agree([[loss + 8 * noise + 0.01] for (loss,) in third], first, "32-true", second)
    assert agreement.agree([[1.005]], [[1.0]], "bf16-mixed") and not agreement.agree([[1.005]], [[1.0]], "32-true")
    assert not agreement.agree([[1.0, 1.0]], [[1.0]], "32-true", [[math.nan]])


def test_the_budget_is_kept_and_the_best_so_far_wins():
    card = Card({"eager torch_compile": 0.5})
    search = card.search(budget=25)
    assert (card.now, search.best.candidate.name) == (25, "compiled")
    assert list(verdicts(search).values())[2:] == ["the budget ran out", "not tried: the budget ran out"]
    assert "The budget of 25 s ran out" in str(Report(search))


def test_lazy_mode_is_the_reference_if_plain_eager_fails():
    search = Card({"eager": TrialError("out of memory")}).search()
    assert (search.reference.candidate.name, search.best.candidate.name) == ("lazy", "HPU graphs")
    assert "Plain eager failed" in str(Report(search))
    assert Card(dict.fromkeys(("eager", "lazy"), TrialError("no such file"))).search().best is None


def test_only_what_the_strategy_and_the_user_allow_is_run():
    card = Card(refused=REFUSALS["FSDP"])
    assert verdicts(card.search())["HPU graphs"] == "not tried: FSDP needs eager mode"
    assert len(card.trials) == 2
    assert Card().search(mode="eager").best.candidate.name == "compiled"
    assert Card({"lazy": 3, "lazy use_hpu_graphs": 4}).search(mode="lazy").best.candidate.name == "lazy"


def test_a_short_script_is_timed_on_the_steps_that_it_has():
    card = Card(steps=8)
    assert card.search().best.candidate.name == "HPU graphs"
    assert {(trial.warmup_steps, trial.timed_steps) for trial in card.trials[1:]} == {(4, 4)}
    (row,) = Card(steps=4).search().rows
    assert "trained for 4 optimizer steps" in str(row.failure)


def test_the_stopwatch_keeps_warm_up_pauses_and_compilations_apart():
    now, compiled, readings = 0, 0, []
    watch = Stopwatch(3, 10, lambda: readings.append(now) or now, lambda: compiled)
    for step in range(13):
        watch.resume()
        now += 100 if step in (0, 1, 2, 5) else 2
        compiled += step in (0, 5)
        watch.end_step()
        if step == 7:
            watch.pause()
            now += 1000
    assert (watch.is_done, watch.warmup_cost) == (True, 300)
    assert watch.laps == [(2, False), (51, True), (2, False), (2, False), (2, False)]
    assert len(set(readings)) == 7 + 2  # the ends of the laps and of the pause: the host runs ahead in between


def test_the_slowest_and_the_fullest_rank_count():
    first = Measurement(warmup_cost=1, laps=[Lap(1, False), Lap(4, False)], losses=[[1.0]], peak_memory_bytes=9)
    second = Measurement(warmup_cost=2, laps=[Lap(3, True), Lap(2, False)], losses=[[2.0]], peak_memory_bytes=1)
    both = Measurement(warmup_cost=2, laps=[Lap(3, True), Lap(4, False)], losses=[[1.0, 2.0]], peak_memory_bytes=9)
    assert of_all_ranks([first, second]) == both


@pytest.fixture
def tune(capfd):
    def run(*arguments):
        status = _command.main(["tune", "--json", *arguments])
        return status, json.loads(capfd.readouterr().out)

    return run


@contextmanager
def on(card):
    Path("my train.py").touch()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trials, "measure", staticmethod(card.measure))
        yield


def test_an_existing_file_is_kept_and_the_command_names_the_new_one(tune):
    Path("gaudi_config.json").write_text("mine")
    given = ["my train.py", "--name", "it's $HOME", "--lazy"]
    with on(Card()):
        for _ in range(2):
            status, result = tune(*given)
        assert (status, Path("gaudi_config.json").read_text()) == (0, "mine")
        assert shlex.split(result["command"])[2:] == ["--lazy", "--gaudi-config", "gaudi_config-1.json", *given]
        assert GaudiConfig.from_pretrained("gaudi_config-1.json") == GaudiConfig(use_hpu_graphs=True)
        assert tune("--overwrite", "--eager", *given)[1]["file"] == "gaudi_config.json"
    assert GaudiConfig.from_pretrained("gaudi_config.json") == GaudiConfig(torch_compile=True)


def test_an_interrupted_or_failed_search_shows_what_it_has_and_writes_nothing(tune):
    with on(Card({"lazy": KeyboardInterrupt()})):
        status, result = tune("my train.py")
    assert (status, result["config"], result["command"]) == (130, {"torch_compile": True}, None)
    with on(Card(steps=0)):
        assert tune("my train.py")[0] == 2
        for bad in ("--steps=1", "--warmup=2", "--budget=nan"):
            assert _command.main(["tune", bad, "my train.py"]) == 2
    assert os.listdir() == ["my train.py"]


def test_a_run_that_hangs_is_ended_with_what_it_has_started():
    reader, writer = os.pipe()

    def hang():
        os.fork()
        os.write(writer, b"x")
        time.sleep(60)

    with pytest.raises(ProcessError, match="did not finish"):
        in_forks(hang, [os.environ.copy()], 1, with_children=True)
    os.close(writer)
    start = time.monotonic()
    with os.fdopen(reader, "rb") as pipe:
        assert pipe.read() == b"xx"  # it ends when no process holds the other end
    assert time.monotonic() - start < 30


TICKING = """\
import os
os.environ["PT_HPU_LAZY_MODE"] = "0"
from lightning_hpu import GaudiConfig, HPUAccelerator, SingleHPUStrategy
from lightning_hpu._check import timing
now = [0.0]
timing.clock = lambda: (lambda: now[0], False)
"""
STEP = """\
config = self.trainer.strategy.gaudi_config
if config.torch_compile:
    os.kill(os.getpid(), 9)
batch_seconds = 1 if config.use_hpu_graphs else 4 if config.pipelining_fwd_bwd else 5 if HPUAccelerator.is_lazy() else 8
now[0] += 100 if self.global_step < 3 else batch_seconds
loss = loss * (1.02 if config.use_hpu_graphs else 1)
"""


def test_a_trainers_script_is_tuned_by_an_injected_clock(tune):
    """Each mode draws other masks. Compilation crashes, and HPU graphs are the fastest, but wrong."""
    scripts.write(
        top=TICKING,
        model="self.drop = nn.Dropout(0.5)",
        logits="torch.rand(1 + HPUAccelerator.is_lazy(), device=x.device)\nlogits = self.drop(x).mean(1)[:, :4] * 9\n"
        "if not self.trainer.strategy.gaudi_config.torch_compile:\n    logits = logits + self.net(x)",
        step=STEP,
        validation="now[0] += 1000",
        trainer='config = GaudiConfig(torch_compile=True, autocast_policy="vendor")\n'
        "trainer = L.Trainer(strategy=SingleHPUStrategy(gaudi_config=config), accumulate_grad_batches=2,"
        " limit_train_batches=8, enable_progress_bar=False, enable_model_summary=False)",
    )
    status, result = tune("--warmup=3", "--steps=5", "train.py")
    rows = {row["name"]: (row.get("step_seconds"), row["failure"] or row["losses"]) for row in result["candidates"]}
    assert rows == {
        "plain eager": (16, "reference"),
        "compiled": (None, "it was killed by SIGKILL"),
        "lazy": (10, "agree"),
        "HPU graphs": (2, "differ"),
        "lazy + pipelining_fwd_bwd": (8, "agree"),
        "lazy + pipelining_fwd_bwd + use_fused_clip_norm": (8, "agree within noise"),
    }
    assert (status, result["candidates"][0]["warmup_seconds"]) == (0, 600)
    assert GaudiConfig.from_pretrained(".") == GaudiConfig(pipelining_fwd_bwd=True, autocast_policy="vendor")
    assert result["command"] == "lightning-hpu run --lazy --gaudi-config gaudi_config.json train.py"
    assert all(name in " ".join(result["notes"]) for name in ("its own `gaudi_config`", "sets PT_HPU_LAZY_MODE"))


FABRIC = """\
import os, lightning as L, torch
fabric = L.Fabric(devices=[1, 0], strategy="hpu_fast_ddp")
fabric.launch()
assert os.environ["HLS_MODULE_ID"] == str(1 - fabric.global_rank) and "PT_HPU_RECIPE_CACHE_CONFIG" not in os.environ
if fabric.strategy.gaudi_config.use_hpu_graphs and fabric.global_rank == 1:
    raise MemoryError("too many graphs")
open("log", "w").write("training")
model = torch.nn.Linear(4, 1)
model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 0.1))
while True:
    model(torch.randn(2, 4).to(fabric.device)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def test_fabric_on_two_emulated_cards_is_ranked_by_counts(capfd, monkeypatch):
    monkeypatch.setenv("PT_HPU_RECIPE_CACHE_CONFIG", "warm,false,1024")
    Path("train.py").write_text(FABRIC)
    assert _command.main(["tune", "--lazy", "--warmup=3", "--steps=2", "--budget=400", "train.py"]) == 0
    output = capfd.readouterr().out
    _, eager, lazy, graphs = (line.split() for line in output.splitlines()[:4])
    assert float(lazy[2]) < float(eager[3]) and lazy[-1] == "agree"
    assert " ".join(graphs).endswith("FAILED: MemoryError: too many graphs")
    assert "No time was measured" in output and " ms" not in output and "its own" not in output
    assert output.endswith("lightning-hpu run --lazy --gaudi-config gaudi_config.json --emulate 2 train.py\n")
    assert sorted(os.listdir()) == ["gaudi_config.json", "train.py"]
