"""What users install runs the README's example and the first half of the tutorial, outside the checkout."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.processes import ROOT, finish, python, start
from tests.test_tutorial import assert_first_half

pytestmark = pytest.mark.slow

BEFORE = """
import lightning_hpu
from lightning.pytorch.demos.boring_classes import BoringDataModule, BoringModel

class Model(BoringModel):
    def on_train_epoch_end(self):
        self.print("trained on", self.trainer.world_size, self.device, "with", lightning_hpu.__file__)
        self.trainer.should_stop = True

model, data = Model(), BoringDataModule()
"""


def copy_of_the_checkout():
    names = subprocess.check_output(["git", "ls-files", "-coz", "--exclude-standard"], cwd=ROOT, text=True)
    source = Path("source").absolute()
    for name in names.split("\0"):
        if (ROOT / name).is_file():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, source / name)
    return source


def wheel(source):
    python("-m", "build", "--no-isolation", "--outdir=dist", source)  # by way of a source distribution
    return next(Path("dist").glob("*.whl"))


def git_url(source):
    for command in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "copy"]):
        subprocess.run(["git", *command], cwd=source, check=True, capture_output=True)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [wheel, git_url])
def test_an_installed_copy_runs_the_readme(package):
    source, site = copy_of_the_checkout(), Path("site").absolute()
    python("-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "-t", site, package(source))
    shutil.rmtree(source)
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    Path("train.py").write_text(BEFORE + example)

    command = [sys.executable, site / "bin" / "lightning-hpu", "run", "--emulate", "2", "train.py"]
    assert f"trained on 2 hpu:0 with {site}" in finish(start(*command, env={"PYTHONPATH": str(site)}))
    assert len(list(site.rglob("presets.yaml"))) == 4
    if package is wheel:
        assert_first_half(command[:2], {"PYTHONPATH": str(site)})
