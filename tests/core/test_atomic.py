"""Replacing a file or a folder, stopped at every call that changes the disk."""

import itertools
import os
from pathlib import Path

import pytest

from lightning_hpu.utilities import find_whole, replacing


def write(path, text, is_folder):
    if is_folder:
        path.mkdir()
    for file in (path / "a", path / "b") if is_folder else (path,):
        file.write_text(text)


def read(path):
    return [(path / name).read_text() for name in "ab"] if path.is_dir() else [path.read_text()] * 2


def replace_and_die(path, is_folder, calls):
    """Return whether the process was killed, which it is at the given number of such calls."""
    if process := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(process, 0)[1]) == 9
    try:
        count = itertools.count()
        for name in ("rename", "replace", "remove", "unlink", "rmdir"):
            stock = getattr(os, name)
            setattr(os, name, lambda *a, stock=stock, **k: os._exit(9) if next(count) == calls else stock(*a, **k))
        with replacing(path) as partial:
            write(partial, "new", is_folder)
    finally:
        os._exit(0)


@pytest.mark.parametrize(("was_folder", "is_folder"), list(itertools.product([False, True], repeat=2)))
def test_a_kill_leaves_the_old_or_the_new_whole(tmp_path, was_folder, is_folder):
    for calls in itertools.count():
        path = tmp_path / str(calls) / "last.ckpt"
        path.parent.mkdir()
        write(path, "old", was_folder)
        if not replace_and_die(path, is_folder, calls):
            break
        assert read(find_whole(path)) in (["old", "old"], ["new", "new"])
        with replacing(path) as partial:
            write(partial, "next", is_folder)
        assert (read(path), os.listdir(path.parent)) == (["next", "next"], ["last.ckpt"])
    assert (read(path), os.listdir(path.parent)) == (["new", "new"], ["last.ckpt"])


def test_an_error_leaves_the_old_and_nothing_else():
    path = Path("out/model")
    assert find_whole(path) is None
    with replacing(path) as partial:
        write(partial, "old", is_folder=True)
    with pytest.raises(ZeroDivisionError), replacing(path) as partial:
        write(partial, "new", is_folder=True)
        raise ZeroDivisionError
    assert (read(path), os.listdir("out")) == (["old", "old"], ["model"])
