"""The tutorial's commands, as it writes them. `test_install.py` runs its first half from a wheel."""

import re
import shlex
import sys
from pathlib import Path

import pytest

from tests.processes import ROOT, finish, start

LAPTOP, SERVER = (ROOT / "docs/tutorial.md").read_text().split("## On a server")
# What stands in for a card, and keeps the longest commands short.
_EMULATED = {
    "selftest": ["--emulate", "2", "--eager", "--only", "devices"],
    "run": ["--emulate", "2"],
    "tune": ["--lazy", "--warmup", "3", "--steps", "5"],
}


def follow(text, program, env=None, *, runs=True):
    """Write and edit `train.py` as the text says, and return each command's output.

    Only the first command must fail: `check` finds the script's faults, and `doctor` finds no card.
    """
    outputs, script = [], Path("train.py")
    for kind, block in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        lines = block.splitlines(keepends=True)
        if kind == "python":
            script.write_text(block)
        elif kind == "diff":
            old, new = ("".join(line[1:] for line in lines if line[0] != other) for other in "+-")
            assert old in script.read_text()
            script.write_text(script.read_text().replace(old, new))
        for name, *words in (shlex.split(line)[1:] for line in lines if runs and line.startswith("lightning-hpu")):
            process = start(*program, name, *_EMULATED.get(name, ()), *words, env=env)
            outputs.append(finish(process, expect_failure=not outputs))
    return outputs


def assert_first_half(program, env):
    logs = set(Path().glob("lightning_logs/*"))
    findings, _, estimate = follow(LAPTOP, program, env)
    assert set(Path().glob("lightning_logs/*")) == logs
    assert all(kind in findings for kind in re.findall(r"^- `(\w+)`", LAPTOP, re.MULTILINE))
    assert "Gaudi 3" in estimate


@pytest.mark.slow
def test_the_servers_half_runs_on_emulated_cards():
    program = [Path(sys.executable).with_name("lightning-hpu")]
    follow(LAPTOP, program, runs=False)
    doctor, *_, on_two_cards = follow(SERVER, program)
    assert "bridge" in doctor
    assert Path("gaudi_config.json").exists()
    assert "2 x GAUDI2, eager mode, precision bf16-mixed, strategy hpu_fast_ddp" in on_two_cards
