import argparse
import os
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import torch

from lightning_hpu import _command
from lightning_hpu._command import doctor, selftest
from lightning_hpu._selftest.cases import Case
from lightning_hpu.emulator.build import core_library
from tests.processes import ROOT, finish, start

HEALTHY = {"stage": "done", "torch": "2.9.0+hpu_1.23.0", "lazy": False, "cards": 2}
TWO_CARDS = "echo '5, HL-225, 1.23.0-2eae87a, 768 MiB'; echo '2, HL-225, 1.23.0-2eae87a, 97021 MiB'"


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def install_bridge(source="", built_for="2.9.0"):
    """As the vendor's wheel lays it out, with the entry point through which `import torch` loads it."""
    write("site/habana_frameworks/torch/__init__.py", source)
    write("site/habana_frameworks/torch/required_version.txt", built_for)
    write("site/habana_frameworks/autoload.py", "def load():\n    import habana_frameworks.torch")
    details = "site/habana_torch_plugin-1.23.0.695.dist-info"
    write(f"{details}/METADATA", "Name: habana-torch-plugin\nVersion: 1.23.0.695")
    write(f"{details}/entry_points.txt", "[torch.backends]\ndevice_backend = habana_frameworks.autoload:load")


def run_command(*, faulty, **env):
    env["PYTHONPATH"] = f"{Path('site').absolute()}:{ROOT}"
    output = finish(start(sys.executable, "-m", "lightning_hpu_command", "doctor", env=env), expect_failure=faulty)
    assert len(output.splitlines()) <= 24
    return " ".join(output.split())


def test_it_answers_when_the_bridge_breaks_import_torch():
    install_bridge("raise OSError('libSynapse.so: cannot open')", built_for="2.5.1")
    output = run_command(faulty=True)
    assert "FAULT torch `import torch` fails: OSError: libSynapse.so: cannot open Remedy:" in output
    assert f"FAULT match the bridge is built for torch 2.5.1, and torch is {version('torch')}" in output


def test_it_answers_when_the_bridge_crashes():
    install_bridge("import os\nos.kill(os.getpid(), 9)")
    output = run_command(faulty=True, TORCH_DEVICE_BACKEND_AUTOLOAD="0")
    assert "FAULT bridge habana-torch-plugin 1.23.0.695 fails to import: the process was killed by signal 9" in output


def test_it_answers_when_torch_itself_is_broken():
    write("site/torch/__init__.py", "raise ImportError('libtorch_cpu.so')")
    assert "`import torch` fails: ImportError: libtorch_cpu.so Remedy: Reinstall torch" in run_command(faulty=True)


@pytest.mark.hpu(cards=2, lazy=True, env={"HLS_MODULE_ID": "1"})
def test_it_tells_free_emulated_cards_from_busy_ones():
    torch.hpu.init()
    del os.environ["HLS_MODULE_ID"]
    output = run_command(
        faulty=False,
        LIGHTNING_HPU_RECIPE_CACHE="1",
        XDG_CACHE_HOME=str(Path("cache").absolute()),
        TORCH_EXTENSIONS_DIR=str(core_library().parent.parent),
    )
    assert "/cache/lightning_hpu-recipes-" in output and not Path("cache").exists()
    assert "2 emulated; free modules: 0; busy: 1" in output
    assert "lazy, for HPU graphs (PT_HPU_LAZY_MODE=1)" in output


@pytest.fixture
def faults(monkeypatch):
    """The faults on a host with the bridge, this `hl-smi`, and these variables."""

    def examine(hl_smi=TWO_CARDS, facts=HEALTHY, **env):
        install_bridge()
        write("bin/hl-smi", f"#!/bin/sh\n{hl_smi}")
        Path("bin/hl-smi").chmod(0o755 if hl_smi else 0o644)
        monkeypatch.syspath_prepend("site")
        monkeypatch.setattr(doctor, "_probe", lambda _: facts)
        for name, value in {"PATH": str(Path("bin").absolute()), "GC_KERNEL_PATH": "bin/hl-smi", **env}.items():
            monkeypatch.setenv(name, value)
        return [row.text for row in doctor.examine() if row.remedy]

    return examine


def test_a_healthy_host_has_no_fault(faults):
    assert faults(HABANA_VISIBLE_MODULES="5", PT_HPU_LAZY_MODE="1") == []
    assert "2 HL-225; free modules: 5; busy: 2" in doctor.as_text(doctor.examine())


@pytest.mark.parametrize(
    ("host", "says"),
    [
        ({"hl_smi": "echo 'no AIPs available' >&2; exit 1"}, "exited with 1. no AIPs available"),
        ({"hl_smi": "", "facts": HEALTHY | {"cards": 0}}, "`hl-smi` is missing"),
        ({"hl_smi": TWO_CARDS.replace("1.23", "1.19")}, "but the bridge is 1.23"),
        ({"hl_smi": TWO_CARDS.replace("768", "98304")}, "free modules: none"),
        ({"hl_smi": TWO_CARDS.replace("97021 MiB", "N/A")}, "no answer from module 2"),
        ({"facts": HEALTHY | {"cards": 0}}, "the bridge sees none"),
        ({"facts": HEALTHY | {"torch": "2.9.1+cpu"}, "PT_HPU_LAZY_MODE": "1"}, "vendor's build"),
        ({"GC_KERNEL_PATH": ""}, "GC_KERNEL_PATH is not set"),
        ({"GC_KERNEL_PATH": "bin/hl-smi:absent.so"}, "GC_KERNEL_PATH names a missing file"),
        ({"PT_HPU_LAZY_MODE": "2"}, "PT_HPU_LAZY_MODE is '2'"),
        ({"HABANA_VISIBLE_MODULES": "2,5,7"}, "names 2,7: busy or absent"),
        ({"HABANA_VISIBLE_MODULES": "all"}, "is 'all'"),
        ({"PT_HPU_AUTOCAST_FP32_OPS_LIST": "absent.txt"}, "names no file"),
        ({"PT_HPU_AUTOCAST_FP32_OPS_LIST": "windows.txt"}, "ignores the lines"),
    ],
)
def test_each_fault_is_named(host, says, faults):
    Path("windows.txt").write_bytes(b"mm\r\nadd\r\n")
    (fault,) = faults(**host)
    assert says in fault


SECRETS = {
    "HABANA_VAULT_TOKEN": "made-up-1",
    "HABANA_LICENCE": "made-up-2-under-a-plain-name",
    "DB_PASSWORD": "/made-up-3",
    "PT_HPU_MIRROR": "https://me:made-up-4@mirror.invalid/",
}
LEAK = (
    f"saw {list(SECRETS.values())} at https://me:made@up-5@hub.invalid/file?signature=made-up-6 in /usr/lib/habanalabs"
)
CLEANED = "'$DB_PASSWORD', '$PT_HPU_MIRROR'] at https://hub.invalid/file in /usr/lib/habanalabs"


@pytest.mark.parametrize("bridge", [f"raise OSError({LEAK!r})", f"raise SystemExit({LEAK!r})"])
def test_no_secret_is_shown(bridge):
    write("site/torch/__init__.py", bridge)
    settings = {"HABANA_LOGS": "/var/log/habana", "PT_HPU_ANY_SWITCH": "true", "LD_LIBRARY_PATH": "/usr/lib/habanalabs"}
    output = run_command(faulty=True, **SECRETS, **settings)
    assert "up-" not in output and CLEANED in output
    assert "HABANA_LOGS=/var/log/habana HABANA_VAULT_TOKEN=(hidden)" in output and "PT_HPU_ANY_SWITCH=true" in output


def test_the_self_test_shows_no_secret_that_a_case_has_printed(monkeypatch, capfd):
    def leak():
        print(LEAK)
        raise OSError(LEAK)

    monkeypatch.setattr(selftest, "all_cases", lambda: [Case("leaking", "It fails.", leak)])
    monkeypatch.setattr(doctor, "_probe", lambda _: {"stage": "done", "emulated": True, "busy": [False]})
    for name, value in SECRETS.items():
        monkeypatch.setenv(name, value)
    assert _command.main(["selftest", "--emulate", "1", "--eager", "--report", "report.md"]) == 1
    report = Path("report.md").read_text()
    assert "up-" not in report + "".join(capfd.readouterr()) and report.count(CLEANED) >= 3


def test_without_a_bridge_it_points_to_emulation(monkeypatch):
    monkeypatch.setattr(doctor, "_probe", lambda _: {"stage": "done"})
    (row,) = [row for row in doctor.examine() if row.topic == "bridge"]
    assert ("not installed" in row.text, "LIGHTNING_HPU_EMULATE" in row.remedy) == (True, True)


def test_variables_that_a_script_sets_too_late(faults, capsys):
    lines = [
        "import os",
        'os.environ["PT_HPU_WEIGHT_SHARING"] = "0"',
        "from lightning import Trainer",
        'print(os.environ["PT_HPU_LAZY_MODE"], os.environ.get("PT_HPU_LAZY_MODE", "0"))',
        'os.environ["PT_HPU_LAZY_MODE"] = "1"',
        'def main(): os.environ.setdefault("PT_ENABLE_INT64_SUPPORT", "1")',
    ]
    write("train.py", "\n".join(lines))
    assert faults() == []
    assert doctor.main(argparse.Namespace(script=Path("train.py"))) == 1
    assert [line.split()[3:6] for line in capsys.readouterr().out.splitlines() if "too late" in line] == [
        ["train.py:5", "sets", "PT_HPU_LAZY_MODE"],
        ["train.py:6", "sets", "PT_ENABLE_INT64_SUPPORT"],
    ]
