"""Where a split's records come from: files, hub data sets, or a recipe's embedded example."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import datasets

from ..errors import RecipeError
from .columns import Columns
from .formats import FileOptions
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
    parts = {name: splits[split] for name in names if split in (splits := text_splits(name, stream))}
    if not parts:
        return None

    def read(notes: Counter[str]) -> Iterator[Record]:
        for name, rows in parts.items():
            if isinstance(rows, list):
                yield from from_files(rows, columns, options).read(notes)
            else:
                yield from read_dataset(name, rows, columns, options, notes)

    files = [file for rows in parts.values() if isinstance(rows, list) for file in rows]
    files += [file["filename"] for rows in parts.values() for file in getattr(rows, "cache_files", ())]
    key = [list(parts), split, [file_identity(Path(file)) for file in files], columns, astuple(options)]
    return Source(f"{', '.join(parts)} ({split})", key, read)


def from_example(split: str, records: Callable[[], Iterable[Record]]) -> Source:
    return Source("the embedded example", [split, sys.version], lambda _: records())


def text_splits(name: str, stream: bool) -> Any:
    """Give each split's rows, or the paths of its local CSV or JSON files, in which `datasets` would make 7 of 007."""
    if is_local(name) and (builder := _load(datasets.load_dataset_builder, name)).name in ("csv", "json"):
        return {str(split): list(files) for split, files in builder.config.data_files.items()}
    return load_splits(name, stream)


def is_local(name: str) -> bool:
    """Tell whether a data set's name is that of a folder."""
    return Path(_parts(name)[0]).is_dir()


def load_splits(name: str, stream: bool) -> Any:
    return _load(datasets.load_dataset, name, streaming=stream)


def _parts(name: str) -> tuple[str, str | None, str | None]:
    unpinned, _, revision = name.partition("@")
    path, _, configuration = unpinned.partition(":")
    return path, configuration or None, revision or None


def _load(load: Callable[..., Any], name: str, **options: Any) -> Any:
    path, configuration, revision = _parts(name)
    try:
        return load(path, configuration, revision=revision, **options)
    except (OSError, ValueError, RuntimeError) as error:
        raise RecipeError(
            f"{name}: the data set cannot be loaded: {' '.join(str(error).split())} Give `--data.dataset_name` as"
            " NAME[:CONFIGURATION][@REVISION], or give files with `--data.train_file`."
        ) from None


def file_identity(path: Path) -> list[Any]:
    status = path.stat()
    return [path.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns]
