"""Notes how a process changes the file system, so that another can put everything back, even after a crash."""

import filecmp
import importlib.util
import json
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from lightning_hpu._core.patching import replace

# Audit events: for each path that one changes, the positions of the path and of the folder that it is relative to.
_CHANGES: dict[str, list[tuple[int, int | None]]] = {
    "open": [(0, None)],
    "os.truncate": [(0, None)],
    "os.mkdir": [(0, 2)],
    "os.rmdir": [(0, 1)],
    "os.remove": [(0, 1)],
    "os.rename": [(0, 2), (1, 3)],
    "os.link": [(1, 3)],
    "os.symlink": [(1, 2)],
}


class FileUndo:
    """Keeps its list, and a copy of each file before its first change, in `folder`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._list = folder / "changes.jsonl"
        self._noted: dict[Path, str] = {}
        self._is_paused = False

    def start(self, apart_from: Iterable[Path]) -> None:
        """Watch this process, for good. Changes under the given folders stay."""
        self._exempt = [path.resolve() for path in (self._folder, *apart_from, Path("/dev"), Path("/proc"))]
        self._folder.mkdir(parents=True, exist_ok=True)
        sys.addaudithook(self._audit)
        # These write from native code, which raises no audit event.
        replace(torch.serialization, "_open_zipfile_writer", self._noting_argument(0))
        if importlib.util.find_spec("safetensors"):
            replace(importlib.import_module("safetensors.torch"), "serialize_file", self._noting_argument(1))

    @contextmanager
    def paused(self) -> Iterator[None]:
        before, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = before

    def _noting_argument(self, position: int) -> Callable[..., Any]:
        def write(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if isinstance(args[position], str | os.PathLike):
                self._note(Path(args[position]).resolve())
            return stock(*args, **kwargs)

        return write

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event not in _CHANGES or self._is_paused or isinstance(args[0], int):
            return
        if event == "open" and not args[2] & (os.O_WRONLY | os.O_RDWR):
            return
        paths = []
        for position, relative_to in _CHANGES[event]:
            folder = f"/proc/self/fd/{args[relative_to]}" if relative_to and args[relative_to] >= 0 else ""
            path = Path(folder, os.fsdecode(args[position]))
            follows_link = event in ("open", "os.truncate")
            paths.append(path.resolve() if follows_link else path.parent.resolve() / path.name)
        if event == "os.mkdir" and os.path.lexists(paths[0]):
            return
        if event == "os.rename" and paths[0].is_dir() and not paths[0].is_symlink():
            inside = sorted(path.relative_to(paths[0]) for path in paths[0].rglob("*"))
            paths += [root / path for root in paths for path in inside]
        for path in paths:
            self._note(path)

    def _note(self, path: Path) -> None:
        if self._is_paused or path in self._noted or "__pycache__" in path.parts:
            return
        if any(path.is_relative_to(folder) for folder in self._exempt):
            return
        if not os.path.lexists(path):
            was = "absent"
        elif path.is_symlink() or path.is_file():
            was = str(self._folder / f"{os.getpid()}-{len(self._noted)}")
            shutil.copy2(path, was, follow_symlinks=False)  # if this fails, so does the change
        elif path.is_dir():
            was = "folder"
        else:  # a pipe or a socket
            return
        self._noted[path] = was
        with self._list.open("a") as file:
            file.write(json.dumps([str(path), was]) + "\n")

    def undo(self) -> list[Path]:
        """Put back what the watched process changed. Return the paths that had existed before."""
        entries = map(json.loads, self._list.read_text().splitlines() if self._list.exists() else ())
        first = {Path(path): was for path, was in reversed(list(entries))}
        self._list.unlink(missing_ok=True)
        for path in sorted((path for path, was in first.items() if was == "absent"), reverse=True):
            _remove(path)
        existed = sorted(path for path, was in first.items() if was != "absent")
        for path in existed:
            (path if first[path] == "folder" else path.parent).mkdir(parents=True, exist_ok=True)
            if first[path] != "folder":
                _restore(Path(first[path]), path)
        return existed


def _remove(path: Path) -> None:
    if path.is_symlink() or path.is_file():
        path.unlink()
        return
    with suppress(OSError):  # it stays if it holds a file that was not seen written
        path.rmdir()


def _restore(copy: Path, path: Path) -> None:
    if copy.is_symlink() or path.is_symlink():
        path.unlink(missing_ok=True)
    elif path.is_file() and filecmp.cmp(copy, path, shallow=False):
        with suppress(OSError):  # the change may have been refused, and then so is ours
            shutil.copystat(copy, path)
        return
    shutil.copy2(copy, path, follow_symlinks=False)
