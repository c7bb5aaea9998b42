"""Where a split's records come from: files, hub data sets, or a recipe's embedded example."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import datasets

from ..errors import RecipeError
from .formats import Columns, FileOptions
from .records import Record, list_files, read_dataset, read_file


@dataclass(frozen=True)
class Source:
    name: str
    key: Any
    """JSON that changes whenever the records might."""
    read: Callable[[Counter[str]], Iterable[Record]]
    """Counts what it leaves out in its argument."""


def from_files(paths: str | Sequence[str], columns: Columns, options: FileOptions) -> Source:
    files = list_files(paths)

    def read(notes: Counter[str]) -> Iterator[Record]:
        for path in files:
            yield from read_file(path, columns, options, notes)

    name = paths if isinstance(paths, str) else ", ".join(paths)
    name += f" ({len(files):,} files)" * (len(files) > 1)
    return Source(name, [list(map(file_identity, files)), columns, astuple(options)], read)


def from_hub(names: Sequence[str], split: str, columns: Columns, options: FileOptions, stream: bool) -> Source | None:
    """The split of those data sets that have it, joined."""
    parts = {name: splits[split] for name in names if split in (splits := load_splits(name, stream))}
    if not parts:
        return None

    def read(notes: Counter[str]) -> Iterator[Record]:
        for name, rows in parts.items():
            yield from read_dataset(name, rows, columns, options, notes)

    files = [Path(file["filename"]) for rows in parts.values() for file in getattr(rows, "cache_files", ())]
    key = [list(parts), split, list(map(file_identity, files)), columns, astuple(options)]
    return Source(f"{', '.join(parts)} ({split})", key, read)


def from_example(split: str, records: Callable[[], Iterable[Record]]) -> Source:
    return Source("the embedded example", [split, sys.version], lambda _: records())


def load_splits(name: str, stream: bool) -> Any:
    unpinned, _, revision = name.partition("@")
    path, _, configuration = unpinned.partition(":")
    try:
        return datasets.load_dataset(path, configuration or None, revision=revision or None, streaming=stream)
    except (OSError, ValueError, RuntimeError) as error:
        raise RecipeError(
            f"{name}: the data set cannot be loaded: {' '.join(str(error).split())} Give `--data.dataset_name` as"
            " NAME[:CONFIGURATION][@REVISION], or give files with `--data.train_file`."
        ) from None


def file_identity(path: Path) -> list[Any]:
    status = path.stat()
    return [path.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns]
