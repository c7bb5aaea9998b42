import os
import re
import sys
import time
from pathlib import Path

import pytest
import torch
import torch._dynamo

from lightning_hpu import _command
from lightning_hpu._command import doctor, selftest
from lightning_hpu._core.parallel.fast_ddp.averager import GradientAverager
from lightning_hpu._selftest import assumptions, cases
from lightning_hpu._selftest.cases import Case


@pytest.fixture(autouse=True)
def no_probe(monkeypatch):
    """It takes a fresh Python, and has tests of its own."""
    monkeypatch.setattr(doctor, "_probe", lambda _: {"stage": "done", "emulated": True, "busy": [False]})


def run(*arguments):
    status = _command.main(["selftest", *arguments])
    report = Path("lightning-hpu-selftest.md").read_text()
    return status, dict(re.findall(r"^\| (\S+) \| (?:eager|lazy) \| (.*) \|$", report, re.MULTILINE)), report


@pytest.mark.parametrize("mode", cases.BOTH)
@pytest.mark.slow
def test_every_case_passes_on_the_emulator(mode, monkeypatch):
    # An earlier test's `save_pretrained` may have imported DeepSpeed here, where it chose the CPU.
    for module in [name for name in sys.modules if name.partition(".")[0] == "deepspeed"]:
        monkeypatch.delitem(sys.modules, module)
    status, rows, report = run("--emulate=2", f"--{mode}")
    refused = ["strategy/sync_batchnorm"] if torch.__version__ < "2.10" else []  # by stock torch 2.9 itself
    assert status == len(refused), report
    assert all("SyncBatchNorm expected input tensor to be on GPU" in rows[name] for name in refused)
    assert [name for name, row in rows.items() if row.startswith("passed")] == [
        case.name for case in selftest.all_cases() if mode in case.modes and case.name not in refused
    ]
    assert report.startswith("# Self-test of lightning_hpu on EMULATED cards")
    assert [path.name for path in Path().iterdir()] == ["lightning-hpu-selftest.md"]


def test_a_wrong_result_fails(monkeypatch):
    for name in ("before_backward", "after_backward", "before_step", "after_step"):
        monkeypatch.setattr(GradientAverager, name, lambda *_, **__: None)
    status, rows, _ = run("--emulate=2", "--eager", "--only", "hpu_fast_ddp")
    assert (status, rows["strategy/hpu_fast_ddp"].startswith("FAILED | AssertionError: the result is off")) == (1, True)


@pytest.mark.slow
def test_a_crash_or_a_hang_ends_one_case_only(monkeypatch):
    def crash():
        print("last words")
        os.kill(os.getpid(), 9)

    planted = [Case("crash", "", crash), Case("hang", "", lambda: time.sleep(200)), Case("pair", "", int, ranks=2)]
    monkeypatch.setattr(selftest, "all_cases", lambda: [*planted, assumptions.CASES[0]])
    monkeypatch.setattr(cases, "_SECONDS", 10)
    status, rows, report = run("--emulate=1", "--eager")
    assert rows == {
        "crash": "FAILED | The process was killed by SIGKILL.",
        "hang": "FAILED | The process did not finish in 10 s.",
        "pair": "skipped | needs 2 cards",
        "loading": "passed | ",
    }
    assert (status, "last words" in report) == (1, True)


@pytest.mark.parametrize(("arguments", "says"), [([], "--emulate 2"), (["--only", "nothing"], "See --list")])
def test_it_never_passes_by_testing_nothing(arguments, says, capfd):
    assert _command.main(["selftest", *arguments]) == 2
    assert says in capfd.readouterr().err


def test_the_list_states_every_assumption(capfd):
    assert _command.main(["selftest", "--list"]) == 0
    stated = dict(line.split(maxsplit=1) for line in capfd.readouterr().out.splitlines())
    assert [case.name for case in assumptions.CASES if not stated[case.name].endswith(".")] == []
