"""Writes and removes the files of a run folder, whole or not at all."""

import itertools
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lightning.pytorch.utilities import rank_zero_warn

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


def set_aside_unless_covered(old: Path, new: Path) -> None:
    """Rename a folder that is about to be replaced, if it holds a file that the new one lacks.

    It stays whole, since such a file, like a converted model or a repository, belongs with the old weights.
    """
    if others := _names(old) - _names(new):
        places = (old.with_name(f"{old.name}.earlier-{number}") for number in itertools.count(1))
        kept = old.rename(next(itertools.filterfalse(os.path.lexists, places)))
        rank_zero_warn(f"The earlier {old} is kept as {kept}, since it holds {min(others)}, which the new one lacks.")


def _names(folder: Path) -> set[str]:
    return {str(path.relative_to(folder)) for path in folder.rglob("*")}
