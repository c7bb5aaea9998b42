"""`run`, `check` and `estimate` take a script, a module or an installed program."""

import json
import os
import sys
from pathlib import Path

import pytest

from lightning_hpu import _command
from lightning_hpu._check.program import Program
from tests.processes import finish, fork_ranks, start

TRAINING = """
import sys
import lightning as L
from lightning.pytorch.demos.boring_classes import BoringModel

class Model(BoringModel):
    def on_train_start(self):
        sys.stdout.write(f"rank {self.global_rank} on {self.device.type} got {sys.argv[1:]}\\n")

def main():
    L.Trainer(devices=int(sys.argv[2]), strategy=sys.argv[3], max_steps=4, barebones=True).fit(Model())
"""


@pytest.fixture(autouse=True)
def tool(monkeypatch):
    """A package with relative imports, and the program that pip would write for it."""
    files = {
        "tool/__init__.py": "",
        "tool/training.py": TRAINING,
        "tool/__main__.py": "from .training import main\nmain()",
        "tool/guarded.py": "from . import training\nclass Own(training.Model): ...\ntraining.Model = Own\n"
        "if __name__ == '__main__': training.main()",
        "bin/their-tool": f"#!{sys.executable}\nimport sys\nsys.path.append({os.getcwd()!r})\n"
        "from tool.training import main\nif __name__ == '__main__': sys.exit(main())",
        "bin/wrapper": "#!/bin/sh\ntheir-tool",
    }
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
        Path(name).chmod(0o755)
    monkeypatch.setenv("PATH", str(Path("bin").absolute()), prepend=os.pathsep)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "strategy"), [("-m tool", "auto"), ("their-tool", "auto"), ("-m tool.guarded", "ddp_spawn")]
)
def test_every_rank_runs_it_on_a_card_with_its_arguments(program, strategy):
    arguments = ["-m", "2", strategy]
    output = finish(
        start(sys.executable, "-m", "lightning_hpu_command", "run", "--emulate=2", *program.split(), *arguments)
    )
    assert [output.count(f"rank {rank} on hpu got {arguments}") for rank in range(2)] == [1, 1]


def test_further_ranks_are_started_by_one_spec_and_relative_imports_go_by_another():
    Path("tool/__main__.py").write_text("from . import __name__ as package")

    def run():
        Program.find("tool", is_module=True).run(restart_by=json.__spec__)
        main = sys.modules["__main__"]
        return main.__spec__.name, vars(main)["__spec__"].name, main.package, sys.argv[0]

    assert fork_ranks(run, cards=0) == [("json", "tool.__main__", "tool", os.path.abspath("tool/__main__.py"))]


@pytest.mark.parametrize("command", ["check", "estimate"])
def test_an_installed_program_is_checked(command, capfd):
    assert _command.main([command, "their-tool", "--devices", "1", "auto"]) in (0, 1)
    assert "rank 0 on hpu got ['--devices', '1', 'auto']" in capfd.readouterr().err


@pytest.mark.parametrize("command", ["run", "check", "estimate"])
@pytest.mark.parametrize(
    ("program", "says"),
    [
        ("tool", "no script at tool, and no program of that name. For a module, use -m"),
        ("-m tools.training", "no module tools.training"),
        ("-m ./tool", "no module ./tool"),
        ("wrapper", "wrapper is no Python program"),
    ],
)
def test_what_cannot_be_run_is_refused(command, program, says, capfd):
    assert _command.main([command, *program.split()]) == 2
    assert says in capfd.readouterr().err


@pytest.mark.slow
def test_a_run_without_a_card_says_so():
    Path("empty.py").touch()
    command = [Path(sys.executable).with_name("lightning-hpu"), "run"]
    assert "finds no card" in finish(start(*command, "empty.py", env={"LIGHTNING_HPU_EMULATE": ""}))
    assert "finds no card" not in finish(start(*command, "--emulate", "1", "empty.py"))
