"""The text columns of users' files and of hub data sets, one checked record at a time."""

import glob
import json
import lzma
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ..errors import RecipeError
from . import conversations
from .columns import ColumnFinder, Columns
from .formats import (
    ABSENT,
    NESTING_LIMIT,
    READERS,
    RECORD_LIMIT,
    TOO_DEEP,
    TOO_LONG,
    FileFormat,
    FileOptions,
    Number,
    Rows,
    dataset_rows,
)

Record = tuple[str, ...]

_SUFFIXES: dict[FileFormat, tuple[str, ...]] = {
    "text": ("", ".txt", ".text", ".md", ".rst"),
    "csv": (".csv",),
    "tsv": (".tsv", ".tab"),
    "json": (".json",),
    "jsonl": (".jsonl", ".ndjson"),
    "parquet": (".parquet", ".pq"),
}
_TABLES = ("text", "csv", "tsv")  # each cell is text, and its line ends are the file's
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zip")
_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[sc]e|copying|citation|notice)(\.(md|txt|rst|cff))?"
    r"|dataset_infos?\.json|_success|thumbs\.db|desktop\.ini",
    re.IGNORECASE,
)
_UNREADABLE = (OSError, EOFError, ImportError, ValueError, lzma.LZMAError, zipfile.BadZipFile, zlib.error)


def list_files(paths: str | Sequence[str]) -> list[Path]:
    """A folder stands for the data in it and below it, in order of name. A pattern stands for what it matches."""
    files = []
    for path in (Path(name).expanduser() for name in ([paths] if isinstance(paths, str) else paths)):
        matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))
        if not matches:
            raise RecipeError(f"{path}: there is no such file. For a hub data set, use `--data.dataset_name`.")
        found = [file for match in matches for file in (_in_folder(match) if match.is_dir() else [match])]
        if found != [path]:
            found = [file for file in dict.fromkeys(found) if not _ABOUT_THE_DATA.fullmatch(file.name)]
        if not found:
            raise RecipeError(f"{path}: the folder holds no files of data.")
        files += found
    return files


def _in_folder(folder: Path) -> list[Path]:
    names = glob.glob("**", root_dir=folder, recursive=True)  # without hidden files and folders
    return sorted(folder / name for name in names if (folder / name).is_file() and "__MACOSX" not in name)


def read_file(path: Path, columns: Columns, options: FileOptions, notes: Counter[str]) -> Iterator[Record]:
    """Give the wanted cells of each row as text, without empty optional ones at its end.

    What is left out is counted or named in `notes`.
    """
    try:
        kind = options.file_format or _format_of(path)
        rows = READERS[kind](path, ColumnFinder(columns, options.optional, notes), options)
        yield from _records(rows, kind in _TABLES, columns, options, notes)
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
        finder = ColumnFinder(columns, options.optional, notes)
        is_table = getattr(rows, "builder_name", None) in _TABLES
        yield from _records(dataset_rows(rows, finder), is_table, columns, options, notes)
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


def _records(
    rows: Rows, is_table: bool, columns: Columns, options: FileOptions, notes: Counter[str]
) -> Iterator[Record]:
    names, is_empty = list(columns.values()), True
    for place, cells in rows:
        row = {kind: _plain(cell) for kind, cell in zip(columns, cells, strict=False)}
        if options.conversations:
            row |= _conversation(row, place, is_table, notes)
        record = tuple(
            _kept(cell, place, name) if name in options.kept else _text(plain, place, name, options)
            for cell, plain, name in zip(cells, row.values(), names, strict=False)
        )
        pairs = zip(names, record, strict=False)
        empty = [name for name, cell in pairs if not (cell.strip() or name in options.may_be_empty + options.optional)]
        if not record:
            notes["blank rows skipped"] += 1
        elif not empty:
            is_empty = False
            while record and not record[-1] and names[len(record) - 1] in options.optional:
                record = record[:-1]
            yield record
        elif options.skip_empty:
            notes["rows with an empty cell skipped"] += 1
        else:
            raise RecipeError(f"{place} is empty under {empty[0]!r}. Fill it in, or pass `--data.skip_empty true`.")
    if is_empty:
        raise RecipeError("it is empty: no row has text in it.")


def _plain(cell: Any) -> Any:
    """Give an empty cell or a number as text, and a list or an object as it is."""
    if cell is ABSENT or cell is None or cell != cell or cell == []:  # NaN
        return ""
    if isinstance(cell, str) or type(cell) in (int, float):
        return str(cell)
    return cell


def _conversation(row: dict[str, Any], place: str, is_table: bool, notes: Counter[str]) -> dict[str, str]:
    """Give the parts of the conversation in a row, each as JSON."""
    parts = {kind: _with_numbers(row[kind], place) for kind in conversations.PARTS if str(row.get(kind, "")).strip()}
    try:
        parts = conversations.read(parts, is_table, notes)
    except RecipeError as error:
        raise RecipeError(f"{place} {error}") from None
    return {kind: json.dumps(part, ensure_ascii=False, default=str) for kind, part in parts.items()}


def _kept(cell: Any, place: str, name: str) -> str:
    if cell is ABSENT:
        return ""
    return _checked(json.dumps(_with_numbers(cell, place), ensure_ascii=False, default=str), place, name)


def _text(cell: Any, place: str, name: str, options: FileOptions) -> str:
    if not isinstance(cell, str):
        raise RecipeError(f"{place} has a {type(cell).__name__} under {name!r}, not text. Each row needs one text.")
    return _checked(cell.strip() if options.strips else cell, place, name)


def _with_numbers(value: Any, place: str, depth: int = 0) -> Any:
    if depth > NESTING_LIMIT:
        raise RecipeError(f"{place} {TOO_DEEP}")
    if isinstance(value, dict):
        return type(value)((key, _with_numbers(item, place, depth + 1)) for key, item in value.items())
    if isinstance(value, list):
        return [_with_numbers(item, place, depth + 1) for item in value]
    if isinstance(value, Number):
        return json.loads(value)
    return None if value != value else value  # JSON has no NaN


def _checked(text: str, place: str, name: str) -> str:
    if len(text) > RECORD_LIMIT:
        raise RecipeError(f"{place} {TOO_LONG}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RecipeError(f"{place} has half a character, {text[error.start]!r}, under {name!r}. Delete it.") from None
    return text
