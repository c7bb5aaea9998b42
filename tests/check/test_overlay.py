"""The private file tree. Every write and deletion here is aimed at the test's own temporary folders."""

import ctypes
import multiprocessing
import os
import shutil
import signal
import sqlite3
import subprocess
import tempfile
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from lightning_hpu._check import overlay, shared_places
from lightning_hpu._core.processes import ProcessError, in_forks
from tests.check.file_operations import describe, perform, plant

NOBODY = 65534


@pytest.fixture
def files(tmp_path_factory, monkeypatch):
    temporary = tmp_path_factory.mktemp("t")
    monkeypatch.setattr("tempfile.tempdir", str(temporary))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path_factory.mktemp("hub")))
    with overlay.overlay() as made:
        yield made
    assert not list(temporary.iterdir())


def apart(files, function, ranks=1):
    def run():
        files.enter()
        return function()

    with files.run():
        return in_forks(run, [{**os.environ, "RANK": str(rank)} for rank in range(ranks)], 120)[0]


def compare_with_a_real_copy(files, folder, seeds):
    for seed in seeds:
        plant(folder / f"user-{seed}")
        plant(folder / f"copy-{seed}")
    before = [describe(folder / f"user-{seed}", with_times=True) for seed in seeds]
    seen = apart(files, lambda: [perform(folder / f"user-{seed}", seed, 80) for seed in seeds])
    for seed, result in zip(seeds, seen, strict=True):
        assert result == perform(folder / f"copy-{seed}", seed, 80), seed
    assert [describe(folder / f"user-{seed}", with_times=True) for seed in seeds] == before


def test_random_operations_give_what_they_give_on_a_real_copy_and_change_nothing(files, tmp_path):
    compare_with_a_real_copy(files, tmp_path, range(60))


@pytest.mark.skipif(os.getuid() != 0, reason="the other tests run as a plain user already")
def test_a_plain_user_gets_the_same(monkeypatch):
    def as_nobody():
        os.setgroups([])
        os.setgid(NOBODY)
        os.setuid(NOBODY)
        ctypes.CDLL(None).prctl(4, ctypes.c_ulong(1))  # PR_SET_DUMPABLE, as for a program that this user has started
        os.chdir(home)
        with overlay.overlay() as files:
            compare_with_a_real_copy(files, home, range(60, 70))
            Path("read-only").touch(0o400)
            with pytest.raises(ProcessError):
                apart(files, partial(Path("read-only").write_text, "x"))

    with tempfile.TemporaryDirectory() as name:
        home = Path(name).resolve()
        os.chown(home, NOBODY, NOBODY)
        monkeypatch.setattr(overlay, "_built_tracer", partial(Path, shutil.copy(overlay._built_tracer(), home)))
        in_forks(as_nobody, [{"HOME": str(home)}], 120)


def test_native_libraries_and_other_programs_write_apart_and_read_back(files):
    parquet, arrow = pytest.importorskip("pyarrow.parquet"), pytest.importorskip("pyarrow")

    def write():
        parquet.write_table(arrow.table({"x": [7]}), "table")
        torch.jit.save(torch.jit.trace(torch.nn.Identity(), torch.ones(1)), "model")
        with closing(sqlite3.connect("database")) as database, database:
            database.execute("pragma journal_mode=wal")
            database.execute("insert into runs values (2)")
        Path("tool").write_text('#!/bin/sh\necho "$1" >> log && mkdir new && cp log new && rm log && cat new/log')
        Path("tool").chmod(0o755)
        with closing(sqlite3.connect("database")) as database:
            rows = database.execute("select * from runs").fetchall()
        output = subprocess.check_output(["./tool", "more"], text=True)
        return parquet.read_table("table").to_pydict(), torch.jit.load("model")(torch.ones(1)).item(), rows, output

    for name in ("table", "model", "log"):
        Path(name).write_text("the user's\n")
    with closing(sqlite3.connect("database")) as database:
        database.executescript("create table runs (x); insert into runs values (1)")
    before = describe(".", with_times=True)
    assert apart(files, write) == ({"x": [7]}, 1.0, [(1,), (2,)], "the user's\nmore\n")
    assert describe(".", with_times=True) == before


def test_workers_shared_memory_and_devices_work(files):
    def load():
        Path(os.devnull).write_text("nothing")
        with multiprocessing.get_context("fork").Manager() as manager:
            return [int(x.sum()) for x in DataLoader(range(8), 2, num_workers=2)], manager.list([1])[0]

    assert apart(files, load) == ([1, 5, 9, 13], 1)


def test_ranks_share_one_tree_and_the_next_run_starts_afresh_but_for_downloads(files):
    def meet():
        with files.keeping():
            Path("download").touch()
        Path(os.environ["RANK"]).touch()
        while not (Path("0").exists() and Path("1").exists()):
            time.sleep(0.01)
        return sorted(os.listdir())

    assert apart(files, meet, ranks=2) == ["0", "1", "download"]
    assert apart(files, os.listdir) == ["download"]
    assert os.listdir() == []


def test_a_real_run_beside_it_keeps_what_it_writes(files):
    go_on, has_written = (multiprocessing.get_context("fork").Event() for _ in range(2))

    def script():
        files.enter()
        Path("best").write_text("a few steps")
        has_written.set()
        assert go_on.wait(60) and Path("best").read_text() == "a few steps"

    with files.run():
        process = multiprocessing.get_context("fork").Process(target=script)
        process.start()
        assert has_written.wait(60)
        Path("best").write_text("a day")
        go_on.set()
        process.join()
    assert (process.exitcode, Path("best").read_text()) == (0, "a day")


def test_a_model_cache_gains_downloads_and_loses_nothing(files):
    old, new = (Path(os.environ["HF_HUB_CACHE"], f"models--{name}") for name in ("old", "new"))
    plant(old)

    def script():
        for model in (old, new):
            model.mkdir(exist_ok=True)
            (model / "partial").write_text("weights")
            (model / "partial").replace(model / "b")
        (old / "a/b").write_text("changed")
        shutil.rmtree(old / "c")
        return (old / "b").read_text(), sorted(os.listdir(old))

    before = describe(old)
    assert apart(files, script) == ("weights", ["a", "b"])
    assert describe(old) == before
    assert {path.name: path.read_text() for path in new.iterdir()} == {"b": "weights"}


def test_no_write_gets_through_when_the_tracer_dies(tmp_path_factory, monkeypatch):
    def script():
        files.enter()
        os.kill(files._tracer_id, signal.SIGKILL)
        while True:
            Path("file").write_text("changed")

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path_factory.mktemp("t")))
    Path("file").write_text("the user's")
    with overlay.overlay() as files, pytest.raises(ProcessError):
        in_forks(script, [os.environ.copy()], 60)
    assert Path("file").read_text() == "the user's"


def test_a_machine_on_which_writes_get_through_is_refused(monkeypatch):
    monkeypatch.setattr(overlay.Overlay, "enter", lambda _: None)
    with pytest.raises(OSError, match=r"not started.*ptrace"), overlay.overlay():
        pass


def test_a_missing_compiler_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(shared_places, "our_builds", lambda: tmp_path)
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(OSError, match="apt install"), overlay.overlay():
        pass
