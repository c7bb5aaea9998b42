"""`make setup` in a likeness of the vendor's Ubuntu image: it has no ensurepip, and its pip lies beside torch."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.processes import ROOT

PIP = "import sys\nopen('pip.log', 'a').write(' '.join([sys.prefix, *sys.argv[1:]]) + '\\n')"


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def link_contents(source, target, *left_out):
    target.mkdir(parents=True, exist_ok=True)
    for entry in source.iterdir():
        if entry.name not in left_out:
            (target / entry.name).symlink_to(entry)


class Image:
    def __init__(self, root):
        library, self.python = Path(sysconfig.get_path("stdlib")), root / "usr/bin/python3"
        link_contents(library.parent, root / "usr" / library.parent.name, library.name)
        link_contents(library, root / "usr" / library.parent.name / library.name, "ensurepip", "site-packages")
        self.python.parent.mkdir()
        shutil.copy(os.path.realpath(sys.executable), self.python)
        self.checkout = root / "root/lightning_hpu"
        write(self.checkout / "lightning_hpu/__init__.py", "__version__ = 'of the checkout'")
        self.env = {"PATH": f"{self.python.parent}:/usr/bin:/bin", "PYTHONPATH": str(self.checkout.parent)}
        self.site = Path(
            self.run(self.python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))").stdout[:-1]
        )
        assert self.site.is_relative_to(root)
        write(self.site / "pip/__main__.py", PIP)

    def install_gaudi_software(self, torch):
        for package, name, version in (("torch", "torch", torch), ("habana_frameworks", "habana_torch_plugin", "1.23")):
            write(self.site / package / "__init__.py")
            write(self.site / f"{name}-{version}.dist-info/METADATA", f"Name: {name}\nVersion: {version}")
        write(self.site / "hook.pth", "import sys; sys.has_run_the_hook = True")  # as setuptools offers distutils

    def run(self, *command, folder=None):
        return subprocess.run(command, cwd=folder or self.checkout, env=self.env, capture_output=True, text=True)

    def set_up(self):
        return self.run("sh", ROOT / "scripts/setup.sh")


@pytest.fixture
def image(tmp_path):
    return Image(tmp_path)


def test_the_environment_gets_the_vendors_torch_and_pip(image):
    image.install_gaudi_software("2.9.0+hpu_1.23.0.git0abc")
    done, venv = image.set_up(), image.checkout / ".venv"
    assert done.returncode == 0, done.stdout + done.stderr
    (call,) = (image.checkout / "pip.log").read_text().splitlines()
    assert call.startswith(f"{venv} install --quiet --constraint .venv/constraints.txt --editable")
    assert (venv / "constraints.txt").read_text() == "torch==2.9.0+hpu_1.23.0.git0abc\n"
    probe = (
        "import sys, torch, habana_frameworks, lightning_hpu; print(lightning_hpu.__version__, sys.has_run_the_hook)"
    )
    assert image.run(venv / "bin/python", "-c", probe, folder=".").stdout == "of the checkout True\n"


@pytest.mark.parametrize(("torch", "remedy"), [("2.7.1+hpu", "torch 2.9 or later"), (None, "install python3-venv")])
def test_what_cannot_work_is_refused_before_pip_runs(image, torch, remedy):
    if torch:
        image.install_gaudi_software(torch)
    done = image.set_up()
    assert (done.returncode, remedy in done.stderr, (image.checkout / "pip.log").exists()) == (1, True, False)
