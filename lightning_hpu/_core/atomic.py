"""Replaces a file or a folder so that a kill at any moment leaves the old one or the new one whole."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def replacing(path: Path, *, leads: bool = True, barrier: Callable[[], object] | None = None) -> Iterator[Path]:
    """Give a path at which to write a file or a folder, which replaces `path` if the block ends without an error.

    Args:
        path: What to replace. It need not exist.
        leads: Whether this process does the replacing. If several enter the block, exactly one of them leads.
        barrier: Waits for all those processes. It is needed if any but the leader writes, or reads the result.
    """
    partial, wait = _beside(path, "partial"), barrier or (lambda: None)
    if leads:
        path.parent.mkdir(parents=True, exist_ok=True)
        _remove(partial)
    try:
        wait()
        yield partial
        wait()
        if leads:
            _swap_in(partial, path)
    finally:
        if leads:
            with suppress(OSError):  # it would hide the first error, and the next call removes the rest
                _remove(partial)
    wait()


def find_whole(path: Path) -> Path | None:
    """Return `path`, or the old copy beside it if a kill met `replacing` between two renames, or None."""
    return next((found for found in (path, _beside(path, "previous")) if found.exists()), None)


def _swap_in(partial: Path, path: Path) -> None:
    """Rename `partial` to `path`. No rename replaces a folder, so an old one steps aside first."""
    previous = _beside(path, "previous")
    if partial.is_file():
        with partial.open("rb") as file:
            os.fsync(file.fileno())
    if os.path.lexists(path) and (partial.is_dir() or path.is_dir()):
        _remove(previous)
        path.rename(previous)
    partial.replace(path)
    _remove(previous)


def _beside(path: Path, state: str) -> Path:
    """Name a hidden neighbour of `path`, since a rename is atomic only within one file system."""
    return path.with_name(f".{path.name}.{state}")


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
