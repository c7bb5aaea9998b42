"""The text columns of users' files and of hub data sets, one checked record at a time."""

import lzma
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ..errors import RecipeError
from .formats import READERS, RECORD_LIMIT, TOO_LONG, Columns, FileFormat, FileOptions, Rows, mapping_rows

Record = tuple[str, ...]

_SUFFIXES: dict[FileFormat, tuple[str, ...]] = {
    "text": ("", ".txt", ".text", ".md", ".rst"),
    "csv": (".csv",),
    "tsv": (".tsv", ".tab"),
    "json": (".json",),
    "jsonl": (".jsonl", ".ndjson"),
    "parquet": (".parquet", ".pq"),
}
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zip")
_UNREADABLE = (OSError, EOFError, ImportError, ValueError, lzma.LZMAError, zipfile.BadZipFile, zlib.error)


def list_files(paths: str | Sequence[str]) -> list[Path]:
    """A folder stands for the files in it, in order of name."""
    files = []
    for path in (Path(name).expanduser() for name in ([paths] if isinstance(paths, str) else paths)):
        if not path.exists():
            raise RecipeError(f"{path}: there is no such file. For a hub data set, use `--data.dataset_name`.")
        inside = sorted(part for part in path.glob("[!.]*") if part.is_file()) if path.is_dir() else [path]
        if not inside:
            raise RecipeError(f"{path}: the folder holds no files.")
        files += inside
    return files


def read_file(path: Path, columns: Columns, options: FileOptions, notes: Counter[str]) -> Iterator[Record]:
    """The wanted cells of each row, as text. What is left out is counted in `notes`."""
    try:
        rows = READERS[options.file_format or _format_of(path)](path, columns, options)
        yield from _records(rows, columns, options, notes)
    except RecipeError as error:
        raise RecipeError(f"{path}: {error}") from None
    except UnicodeError as error:
        raise RecipeError(
            f"{path}: this is not {options.encoding.removesuffix('-sig')} text ({error}). Save it as UTF-8, or name its"
            " encoding, as in `--data.encoding cp1252` or `--data.encoding utf-16`."
        ) from None
    except _UNREADABLE as error:
        raise RecipeError(f"{path}: it cannot be read: {error}. Is it whole, and what its name says?") from None


def read_dataset(
    name: str, rows: Iterable[Any], columns: Columns, options: FileOptions, notes: Counter[str]
) -> Iterator[Record]:
    """As `read_file`, for a split of a hub data set."""
    try:
        yield from _records(mapping_rows(rows, columns), columns, options, notes)
    except RecipeError as error:
        raise RecipeError(f"{name}: {error}") from None


def _format_of(path: Path) -> FileFormat:
    suffix = path.suffix.lower()
    if suffix in _COMPRESSED:
        suffix = Path(path.stem).suffix.lower() or suffix
    for name, suffixes in _SUFFIXES.items():
        if suffix in suffixes:
            return name
    raise RecipeError(
        f"the name does not say what kind of file this is. If it is one of {list(_SUFFIXES)}, say which with"
        " `--data.file_format`. Save a spreadsheet as CSV."
    )


def _records(rows: Rows, columns: Columns, options: FileOptions, notes: Counter[str]) -> Iterator[Record]:
    names, is_empty = list(columns.values()), True
    for place, cells in rows:
        record = tuple(_text(cell, place, name) for cell, name in zip(cells, names, strict=False))
        empty = [name for name, cell in zip(names, record, strict=False) if not (cell or name in options.may_be_empty)]
        if not record:
            notes["blank rows skipped"] += 1
        elif not empty:
            is_empty = False
            yield record
        elif options.skip_empty:
            notes["rows with an empty cell skipped"] += 1
        else:
            raise RecipeError(f"{place} is empty under {empty[0]!r}. Fill it in, or pass `--data.skip_empty true`.")
    if is_empty:
        raise RecipeError("it is empty: no row has text in it.")


def _text(cell: Any, place: str, name: str) -> str:
    if cell is None or cell != cell:  # NaN
        return ""
    if type(cell) not in (str, int, float):
        raise RecipeError(f"{place} has a {type(cell).__name__} under {name!r}, not text. Each row needs one text.")
    text = str(cell).replace("\r\n", "\n").strip()
    if len(text) > RECORD_LIMIT:
        raise RecipeError(f"{place} {TOO_LONG}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RecipeError(f"{place} has half a character, {text[error.start]!r}, under {name!r}. Delete it.") from None
    return text
