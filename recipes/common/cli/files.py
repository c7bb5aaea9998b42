"""Files and folders that are replaced whole or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import RecipeError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write a file at, which then takes the place of `path`."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        yield partial
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise RecipeError(f"{path} cannot be written: {error.strerror}") from None
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def swap_in(partial: Path, path: Path) -> None:
    """No rename replaces a folder, so the old one stays beside it until the new one is in place."""
    previous = path.with_suffix(".previous")
    if path.exists() and (partial.is_dir() or path.is_dir()):
        remove(previous)
        path.rename(previous)
    partial.replace(path)
    remove(previous)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
