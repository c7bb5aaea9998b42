"""The rows of text, CSV, TSV, JSON, JSON Lines and Parquet files."""

import csv
import io
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import datasets
import pandas as pd
import pyarrow.parquet
from pandas.io.common import get_handle

from ..errors import RecipeError
from . import nested
from .columns import ColumnFinder

RECORD_LIMIT = 2**24  # characters: some thirty novels
TOO_LONG = f"holds over {RECORD_LIMIT:,} characters, the limit for one record. Split it up."
NESTING_LIMIT = 100
TOO_DEEP = f"is nested more than {NESTING_LIMIT} levels deep, the limit for one record."

FileFormat = Literal["text", "csv", "tsv", "json", "jsonl", "parquet"]
Rows = Iterator[tuple[str, Sequence[Any]]]  # where a row is, and its wanted cells: none for a blank row

ABSENT = object()  # the cell of an optional column that a row does not have
_ROWS_AT_ONCE = 256
_HEADER_SEARCH_LINES = 20
_NO_DELIMITER = "\x1f"  # in a table of one column, a comma is text
_QUOTING_HINT = (
    "A cell with a delimiter or a line break in it needs quotes around it. If quotes are plain text in this file,"
    " pass `--data.quoted false`."
)


@dataclass(frozen=True)
class FileOptions:
    """See `TextDataModule`, whose arguments these are."""

    file_format: FileFormat | None = None
    encoding: str = "utf-8-sig"
    delimiter: str | None = None
    skip_rows: int = 0
    quoted: bool = True
    skip_empty: bool = False
    may_be_empty: tuple[str, ...] = ()  # columns, by name
    optional: tuple[str, ...] = ()  # columns that may also be missing
    conversations: bool = False  # a row is a conversation, whose `conversations.PARTS` come as JSON
    kept: tuple[str, ...] = ()  # columns whose cells may be anything; they come as JSON
    strips: bool = False  # takes the whitespace off both ends of each cell


class Number(str):
    """A number of a JSON file, as it was written."""


class _Lines(io.TextIOWrapper):
    """Numbers its lines, and refuses one past the limit without reading all of it."""

    number = 0

    def __next__(self) -> str:  # type: ignore[override]
        if not (line := self.readline(RECORD_LIMIT + 1)):
            raise StopIteration
        self.number += 1
        if len(line) > RECORD_LIMIT:
            raise RecipeError(f"line {self.number} {TOO_LONG}")
        if "\0" in line:
            raise UnicodeError(f"line {self.number} has NUL characters, as UTF-16 and damaged files do")
        return line


@contextmanager
def _open(path: Path, options: FileOptions, newline: str | None = None) -> Iterator[_Lines]:
    with get_handle(path, "rb", compression="infer", is_text=False) as file:
        yield _Lines(file.handle, options.encoding, newline=newline)


def _text_rows(path: Path, columns: ColumnFinder, options: FileOptions) -> Rows:
    if len(columns.required) > 1:
        raise RecipeError(
            f"plain text has no columns, and {columns.required} are needed. Use CSV or JSON Lines; if this is a"
            " table, say so with `--data.file_format`."
        )
    with _open(path, options) as lines:
        for line in itertools.islice(lines, options.skip_rows, None):
            cells = [line.removesuffix("\n"), *[ABSENT] * (len(columns) - 1)]
            yield f"line {lines.number}", cells if line.strip() else []


def _table_rows(path: Path, columns: ColumnFinder, options: FileOptions) -> Rows:
    above, delimiter, header, is_spaced = _find_header(path, columns, options)
    places = columns.places(header)
    limit = csv.field_size_limit(RECORD_LIMIT)
    try:
        with _open(path, options, newline="" if _has_plain_line_ends(path, options) else None) as lines:
            rows = _parse(lines, delimiter, options, skiprows=above, is_spaced=is_spaced or options.strips)
            for number, row in enumerate(itertools.islice(rows, 1, None), start=above + 2):
                cells = [cell for cell in row if isinstance(cell, str)]
                if not "".join(cells).strip():
                    yield f"row {number}", []
                elif len(cells) < len(header):
                    raise RecipeError(f"row {number} has {len(cells)} of {len(header)} cells. {_QUOTING_HINT}")
                elif cells == header and len(header) > 1:
                    raise RecipeError(f"row {number} repeats the header. Delete it, or give the parts as a list.")
                else:
                    yield f"row {number}", _pick(cells, places)
    except (pd.errors.ParserError, csv.Error) as error:
        problem = f"a cell {TOO_LONG}" if "field limit" in str(error) else f"{str(error).strip('. ')}. {_QUOTING_HINT}"
        raise RecipeError(f"broken at or before line {lines.number}: {problem}") from None
    finally:
        csv.field_size_limit(limit)


def _has_plain_line_ends(path: Path, options: FileOptions) -> bool:
    """Tell whether lines end in LF alone. A CR within a cell is then data, and else part of a converted line end."""
    with _open(path, options, newline="") as lines:
        return "\r" not in next(lines)


def _parse(
    lines: Any, delimiter: str, options: FileOptions, skiprows: int = 0, is_spaced: bool = True
) -> Iterator[Sequence[Any]]:
    # The header is read as a row, and by the Python engine. Otherwise pandas makes an index of a surplus cell.
    for chunk in pd.read_csv(
        lines,
        sep=delimiter,
        engine="python",
        header=None,
        skiprows=skiprows,
        skip_blank_lines=False,
        skipinitialspace=is_spaced,
        dtype=object,
        keep_default_na=False,
        quoting=csv.QUOTE_MINIMAL if options.quoted else csv.QUOTE_NONE,
        chunksize=_ROWS_AT_ONCE,
    ):
        yield from chunk.itertuples(index=False, name=None)


def _find_header(path: Path, columns: ColumnFinder, options: FileOptions) -> tuple[int, str, list[str], bool]:
    """The lines above the header, its delimiter, its cells, and whether a space follows the delimiter."""
    delimiters = options.delimiter or f"{_NO_DELIMITER},;\t|"
    first = None
    with _open(path, options) as lines:
        for line in itertools.islice(lines, options.skip_rows, options.skip_rows + _HEADER_SEARCH_LINES):
            if not line.strip(f'{delimiters}" \n'):
                continue
            splits = [(lines.number - 1, mark, _split(line, mark, options), f"{mark} " in line) for mark in delimiters]
            best = max(splits, key=lambda split: (columns.is_header(split[2]), len(split[2])))
            if columns.is_header(best[2]):
                if first:
                    raise RecipeError(f"the header is on line {best[0] + 1}. Pass `--data.skip_rows {best[0]}`.")
                return best
            first = first or best
    if first is None:
        raise RecipeError("it is empty.")
    return first


def _split(line: str, delimiter: str, options: FileOptions) -> list[str]:
    try:
        return list(next(_parse(io.StringIO(line), delimiter, options)))
    except (ValueError, csv.Error):
        return []


def _json_rows(path: Path, columns: ColumnFinder, options: FileOptions) -> Rows:
    with _open(path, options) as file:
        start = file.readline(RECORD_LIMIT)
        # Many a file named .json has an object on each line.
        is_lines = start.strip().startswith("{") and start.strip().endswith("}")
        text = "" if is_lines else start + file.read()
    if is_lines:
        yield from _json_lines_rows(path, columns, options)
    elif text.strip():
        yield from _json_objects(text, None, columns)


def _json_lines_rows(path: Path, columns: ColumnFinder, options: FileOptions) -> Rows:
    with _open(path, options) as lines:
        for line in itertools.islice(lines, options.skip_rows, None):
            yield from _json_objects(line, lines.number, columns) if line.strip() else [(f"line {lines.number}", [])]


def _json_objects(text: str, line: int | None, columns: ColumnFinder) -> Rows:
    try:
        value = json.loads(text, parse_int=Number, parse_float=Number, parse_constant=lambda _: None)
    except RecursionError:
        raise RecipeError(f"{f'line {line}' if line else 'a value'} {TOO_DEEP}") from None
    except json.JSONDecodeError as error:
        remedy = "Mend it" + (", or pass `--data.file_format json` if one value spans the file" if line == 1 else "")
        raise RecipeError(f"line {line or error.lineno} is not valid JSON: {error.msg}. {remedy}.") from None
    if isinstance(value, dict) and not columns.has_any(value):
        lists = [part for part in value.values() if isinstance(part, list) and part and isinstance(part[0], dict)]
        if len(lists) == 1 and ((line or 1) == 1 or columns.has_any(lists[0][0])):
            value = lists[0]  # {"version": 1, "data": [...]}
    if isinstance(value, list):
        yield from mapping_rows(value, columns, "item")
    else:
        yield _mapping_row(f"line {line or 1}", value, columns)


def _parquet_rows(path: Path, columns: ColumnFinder, options: FileOptions) -> Rows:
    with get_handle(path, "rb", compression="infer", is_text=False) as file:
        table = pyarrow.parquet.ParquetFile(file.handle)
        schema = table.schema_arrow
        yield from _arrow_rows(schema, lambda names: table.iter_batches(_ROWS_AT_ONCE, columns=names), columns)


def dataset_rows(rows: Iterable[Any], columns: ColumnFinder) -> Rows:
    """Give the rows of a hub data set. One that is on disk is read as Parquet is, with the types of its columns."""
    if not isinstance(rows, datasets.Dataset):
        return mapping_rows(rows, columns)
    table = rows.data.table
    return _arrow_rows(table.schema, lambda names: table.select(names).to_batches(_ROWS_AT_ONCE), columns)


def _arrow_rows(schema: Any, batches: Callable[[list[str]], Iterable[Any]], columns: ColumnFinder) -> Rows:
    fields = [schema.field(place) for place in dict.fromkeys(columns.places(schema.names)) if place is not None]
    fields = fields or list(schema)[:1]  # if all wanted columns are optional and missing, the rows are still not blank
    rows = (row for batch in batches([field.name for field in fields]) for row in batch.to_pylist())
    return mapping_rows(
        ({field.name: nested.from_arrow(row[field.name], field.type) for field in fields} for row in rows), columns
    )


def mapping_rows(rows: Iterable[Any], columns: ColumnFinder, kind: str = "row") -> Rows:
    return (_mapping_row(f"{kind} {number}", row, columns) for number, row in enumerate(rows, start=1))


def _mapping_row(place: str, row: Any, columns: ColumnFinder) -> tuple[str, list[Any]]:
    if not isinstance(row, Mapping):
        raise RecipeError(f"{place} is not an object with the keys {columns.required}.")
    cells = list(row.values())
    if all(cell is None or (isinstance(cell, str) and not cell.strip()) for cell in cells):
        return place, []
    return place, _pick(cells, columns.places(list(row), place))


def _pick(cells: Sequence[Any], places: Sequence[int | None]) -> list[Any]:
    return [ABSENT if place is None else cells[place] for place in places]


READERS: dict[FileFormat, Callable[[Path, ColumnFinder, FileOptions], Rows]] = {
    "text": _text_rows,
    "csv": _table_rows,
    "tsv": _table_rows,
    "json": _json_rows,
    "jsonl": _json_lines_rows,
    "parquet": _parquet_rows,
}
