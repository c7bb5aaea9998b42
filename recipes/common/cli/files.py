"""Writes and removes the files of a run folder, whole or not at all."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lightning_hpu.utilities import replacing as replacing_atomically

from ..errors import RecipeError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a path at which to write the file that replaces `path`, and report a failure as a `RecipeError`."""
    try:
        with replacing_atomically(path) as partial:
            yield partial
    except OSError as error:
        raise RecipeError(f"{path} cannot be written: {error.strerror or error}") from None


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def remove(path: Path) -> None:
    """Remove a file or a folder. It moves away first, so that a kill leaves no half of it under its name."""
    with tempfile.TemporaryDirectory(".partial", dir=path.parent) as folder:
        path.rename(Path(folder, path.name))
