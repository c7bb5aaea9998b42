"""Compiled recipes are kept in a private folder of bounded size."""

import fcntl
import os
import random
import shutil
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import lightning as L
import pytest

from lightning_hpu._core import bridge, recipe_cache
from lightning_hpu._core.recipe_cache import SWITCH, VARIABLE
from lightning_hpu.emulator.build import core_library
from tests.models import Regression, loader, trainer
from tests.processes import fork_ranks

NAME = f"lightning_hpu-recipes-{os.getuid()}"
MB = 2**20


@pytest.fixture(autouse=True)
def host(tmp_path, monkeypatch):
    """A cache folder and a temporary folder on a roomy local disk."""
    monkeypatch.setattr(os, "environ", {**os.environ, "TORCH_EXTENSIONS_DIR": str(core_library().parent.parent)})
    os.environ.update({SWITCH: "1", "XDG_CACHE_HOME": str(tmp_path / "cache")})
    Path("tmp").mkdir(mode=0o700)
    Path("mounts").write_text("/dev/a / ext4 rw 0 0\n")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    monkeypatch.setattr(recipe_cache, "_MOUNTS", tmp_path / "mounts")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2**40))
    yield
    recipe_cache._in_use.close()


@pytest.fixture
def folder(monkeypatch):
    """The folder that a new run would get."""

    def prepare(card="gaudi2", **variables):
        os.environ.update(variables)
        recipe_cache.prepare(card)
        return Path(os.environ[VARIABLE].split(",")[0]) if VARIABLE in os.environ else None

    monkeypatch.setattr(bridge, "is_lazy", lambda: False)
    return prepare


def fill(path, size):
    path.parent.mkdir(exist_ok=True)
    with path.open("wb") as file:
        file.truncate(size)


def test_all_ranks_and_later_runs_name_one_folder_before_they_take_their_cards():
    def run(start):
        seen, init = [], bridge.hpu().init
        bridge.hpu().init = lambda: (seen.append(os.environ[VARIABLE]), init())
        start()
        return seen[0]

    def use_the_card_early():
        L.Fabric(accelerator="hpu", devices=1)
        assert not bridge.hpu().is_initialized()
        bridge.hpu().init()

    settings = fork_ranks(lambda: run(lambda: trainer(max_steps=1).fit(Regression(), loader())), ranks=2)
    (setting,) = {*settings, *fork_ranks(lambda: run(use_the_card_early))}
    path, clears, size = setting.split(",")
    assert (Path(path).parent, clears, size) == (Path("cache", NAME).absolute(), "false", "8192")
    assert [place.stat().st_mode & 0o777 for place in (Path(path), Path(path).parent)] == [0o700] * 2


def test_whatever_changes_a_recipe_changes_the_folder(folder, monkeypatch):
    found = [folder(), folder("gaudi3"), folder(PT_HPU_FORCE_TANH_FOR_GELU="1")]
    for owner, name, value in ((bridge, "version", lambda: "1.30.0"), (bridge, "is_lazy", lambda: True)):
        monkeypatch.setattr(owner, name, value)
        found.append(folder())
    assert len(set(found)) == 5
    assert folder(HLS_MODULE_ID="3", RANK="3") == found[-1]
    assert recipe_cache.describe("gaudi2") == f"kept in {found[-1]}"


def test_the_users_choice_wins(folder):
    assert folder() and folder(**{SWITCH: "0"}) is None
    assert folder(**{SWITCH: "1"}) and folder(PT_RECIPE_CACHE_PATH="/old") is None
    del os.environ["PT_RECIPE_CACHE_PATH"]
    for own in ("/mine,true,5", ""):
        folder(**{VARIABLE: own})
        assert os.environ[VARIABLE] == own


@pytest.mark.parametrize("fault", ["open", "link", "foreign", "open above", "network", "comma", "read-only", "full"])
def test_an_unfit_place_is_passed_over_and_left_alone(fault, folder, monkeypatch):
    base = Path("a,b" if fault == "comma" else "my cache").absolute()
    base.mkdir(mode=0o700)
    if fault == "open":
        (base / NAME).mkdir()
        (base / NAME).chmod(0o755)
    elif fault == "link":
        (base / NAME).symlink_to(Path("tmp").absolute())
    elif fault == "foreign":
        (base / NAME).mkdir(mode=0o700)
        lstat, theirs = Path.lstat, SimpleNamespace(st_mode=0o40700, st_uid=os.getuid() + 1)
        monkeypatch.setattr(Path, "lstat", lambda path: theirs if path == base / NAME else lstat(path))
    elif fault == "open above":
        base.chmod(0o777)
    elif fault == "network":
        Path("mounts").write_text("/dev/a / ext4 rw 0 0\nhost:/ " + str(base).replace(" ", r"\040") + " nfs4 rw 0 0\n")
    elif fault == "read-only":
        (base := base / "file").touch()
    elif fault == "full":
        monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=MB if path == base else 2**40))
    before = list(base.rglob("*"))
    assert folder(XDG_CACHE_HOME=str(base)).parent == Path("tmp", NAME).absolute()
    assert fault == "link" or list(base.rglob("*")) == before
    Path("tmp", NAME).chmod(0o777)
    assert folder() is None


@pytest.mark.parametrize("seed", range(5))
def test_the_oldest_folders_go_unless_they_are_in_use(seed, folder):
    draw, own = random.Random(seed), folder()
    fill(own / "a.recipe", 1000 * MB)
    sizes = {own.with_name(f"v{age}"): draw.randint(400, 2000) * MB for age in range(9)}
    for age, (other, size) in enumerate(sizes.items()):
        fill(other / "a.recipe", size)
        os.utime(other, (1000 - age,) * 2)
    os.utime(own, (0, 0))
    busy = draw.choice(list(sizes)[1:])
    with recipe_cache._locked(busy, fcntl.LOCK_SH):
        assert folder() == own
    kept = set(own.parent.iterdir())
    assert {own, busy, own.with_name("v0")} <= kept and (own / "a.recipe").exists()
    assert 1000 * MB + sum(sizes[other] for other in kept - {own, busy}) <= 4096 * MB


def test_frozen_weights_never_reach_another_run(folder, monkeypatch):
    own = folder()
    fill(weights := own / "0" / "123_const_tensor_7.data", 8)
    with recipe_cache._locked(own, fcntl.LOCK_SH):
        assert folder() is None
    assert folder() == own and not weights.exists()
    monkeypatch.setitem(sys.modules, "habana_frameworks.torch.core.quantization", SimpleNamespace(_set_env=1))
    assert folder() == own
    sys.modules["habana_frameworks.torch.core.quantization"]._set_env = 0
    assert folder() is None
