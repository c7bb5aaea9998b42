"""Where captioned images come from. A record is a reference to an image, and its caption."""

import codecs
import glob
import os
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import datasets
from PIL import Image

from ..common.data import sources
from ..common.data.cache import chunks
from ..common.data.columns import note_unread
from ..common.data.formats import FileOptions
from ..common.data.records import Record, read_dataset, read_file
from ..common.errors import RecipeError
from . import digits
from .photos import read_photo

# Pillow cannot read the last three, but they are photos, and must not be passed over in silence.
_PHOTOS = {
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif", ".ppm", ".pgm"),
    *(".jpe", ".jp2", ".j2k", ".tga", ".pnm", ".psd"),
    *(".heic", ".heif", ".jxl"),
}
_MOST_NAMED = 10
_STEPS_OF_DIGITS = 20


@dataclass(frozen=True)
class ImageSource(sources.Source):
    open: Callable[[str], Image.Image]


@dataclass(frozen=True)
class Layout:
    """See `StableDiffusionDataModule`, whose arguments these are."""

    image_column: str | None
    caption_column: str
    default_caption: str | None
    files: FileOptions


def from_paths(option: str, paths: Sequence[str], layout: Layout) -> ImageSource:
    """Each path is a folder of images, a table that lists images, or a pattern of such paths."""
    named = [Path(path).expanduser() for path in paths]
    matches = {path: [] if path.exists() else sorted(glob.glob(str(path), recursive=True)) for path in named}
    given = [Path(match) for path in named for match in matches[path] or [str(path)]]
    if missing := [path for path in given if not path.exists()]:
        raise RecipeError(
            f"`{option}` {missing[0]}: there is no such folder. For a hub data set, use `--data.dataset_name`."
        )
    notes: Counter[str] = Counter()
    records = [
        (os.path.abspath(image), caption)
        for path in given
        for image, caption in (_in_folder if path.is_dir() else _in_table)(path, layout, notes)
    ]

    def read(counts: Counter[str]) -> list[Record]:
        counts.update(notes)
        return list(records)

    stamps = [sources.file_identity(Path(image)) for image, _ in records if os.path.exists(image)]
    return ImageSource(", ".join(paths), [records, notes, stamps, astuple(layout)], read, _open_file)


def _in_folder(folder: Path, layout: Layout, notes: Counter[str]) -> Iterator[tuple[Path, str]]:
    """Captions are in `metadata.*` tables, as for `datasets`, or else in a `.txt` beside each image."""
    found = (folder / name for name in glob.glob("**", root_dir=folder, recursive=True))  # leaves hidden files out
    files = sorted(path for path in found if not path.is_dir())
    tables = [p for p in files if p.name.lower().startswith("metadata.") and p.suffix.lower() not in (".txt", *_PHOTOS)]
    if rivals := [home for home, count in Counter(table.parent for table in tables).items() if count > 1]:
        raise RecipeError(f"{rivals[0]} holds several metadata files. Pass the one to read in place of the folder.")
    listed = [record for table in tables for record in _in_table(table, layout, notes)]
    known = {os.path.abspath(image) for image, _ in listed}
    others = [path for path in files if path.suffix.lower() in _PHOTOS and os.path.abspath(path) not in known]
    if not listed and not others:
        raise RecipeError(f"{folder}: the folder holds no images.")
    for path in (path for path in files if path not in tables and os.path.abspath(path) not in known):
        if path.suffix.lower() not in (".txt", "", *_PHOTOS):
            note_unread(notes, f"files that end in {path.suffix.lower()[:20]!r}")
    texts = {path.with_suffix(""): path for path in files if path.suffix.lower() == ".txt"}
    yield from listed
    for image in others:
        text = texts.get(image.with_suffix("")) or texts.get(image)
        yield image, _caption_in(text, layout.files.encoding) if text else ""


def _caption_in(path: Path, encoding: str) -> str:
    if not path.read_bytes().removeprefix(codecs.BOM_UTF8).strip():
        return ""
    lines = read_file(path, {"caption_column": "text"}, FileOptions("text", encoding, strips=True), Counter())
    return " ".join(line for (line,) in lines)


def _in_table(table: Path, layout: Layout, notes: Counter[str]) -> Iterator[tuple[Path, str]]:
    columns = {"image_column": layout.image_column or "file_name", "caption_column": layout.caption_column}
    options = replace(layout.files, may_be_empty=(layout.caption_column,))
    for name, caption in read_file(table, columns, options, notes):
        # Windows writes backslashes, and macOS stores accents apart from their letters.
        spellings = [name, *(unicodedata.normalize(form, name.replace("\\", "/")) for form in ("NFC", "NFD"))]
        paths = [table.parent / spelling for spelling in spellings]
        yield next(filter(os.path.exists, paths), paths[0]), caption


def _open_file(reference: str) -> Image.Image:
    return read_photo(Path(reference), reference)


def from_hub(names: Sequence[str], split: str, layout: Layout) -> ImageSource | None:
    column, parts = layout.image_column or "image", {}
    for name in names:
        if (rows := sources.load_splits(name, False).get(split)) is None:
            continue
        if not isinstance(rows.features.get(column), datasets.Image):
            raise RecipeError(
                f"{name} has no images under {column!r}, among {rows.column_names}. Choose with `--data.image_column`."
            )
        parts[name] = rows.cast_column(column, datasets.Image(decode=False))
        if isinstance(rows.features.get(layout.caption_column), datasets.ClassLabel):
            raise RecipeError(
                f"{name} has class numbers under {layout.caption_column!r}. Choose text with `--data.caption_column`."
            )
    options = replace(layout.files, may_be_empty=(layout.caption_column,))

    def read(notes: Counter[str]) -> Iterator[Record]:
        for name, rows in parts.items():
            # The number keeps a row without a caption from counting as blank.
            numbered = ({**row, column: f"{name}, row {at}"} for at, row in enumerate(rows, start=1))
            columns = {"image_column": column, "caption_column": layout.caption_column}
            yield from read_dataset(name, numbered, columns, options, notes)

    files = [Path(file["filename"]) for rows in parts.values() for file in rows.cache_files]
    key = [list(parts), split, list(map(sources.file_identity, files)), astuple(layout)]
    return ImageSource(f"{', '.join(parts)} ({split})", key, read, partial(_open_row, parts, column)) if parts else None


def _open_row(parts: dict[str, Any], column: str, reference: str) -> Image.Image:
    name, _, number = reference.rpartition(", row ")
    cell = parts[name][int(number) - 1][column] or {}
    return read_photo(
        Path(cell["path"]) if cell.get("path") and not cell["bytes"] else cell.get("bytes") or b"", reference
    )


def from_digits(step_size: int = 1) -> ImageSource:
    """As a stand-in for timing, they repeat until they fill some steps."""
    records = [(str(row), digits.PROMPTS[value]) for row, value in enumerate(digits.images()[1])]
    repeats = 1 if step_size < len(records) // 2 else -(-_STEPS_OF_DIGITS * step_size // len(records))
    name = "scikit-learn's digits" + f", {repeats} times over" * (repeats > 1)
    return ImageSource(name, [digits.PROMPTS, repeats], lambda _: [*records] * repeats, _open_digit)


def _open_digit(reference: str) -> Image.Image:
    return digits.images()[0][int(reference)]


def checked(source: ImageSource, layout: Layout, notes: Counter[str]) -> Iterator[dict[str, str]]:
    """The source's rows, each image decoded once. Faults are named together, so that one pass can correct them all."""
    broken: list[str] = []
    uncaptioned, is_empty = [], True
    with ThreadPoolExecutor() as pool:
        for records in chunks(_captioned(source.read(notes), layout, notes), 256):
            broken += filter(None, pool.map(partial(_fault, source), (image for image, _ in records)))
            uncaptioned += [image for image, caption in records if not caption]
            is_empty = False
            yield from ({"image": image, "caption": caption} for image, caption in records)
    faults = []
    if broken:
        faults.append(f"{_listing(broken, 'that cannot be read')}\nMend or remove each.")
    if uncaptioned:
        faults.append(
            f"{_listing(uncaptioned, 'without a caption')}\nGive each a row in the metadata or a .txt of the same name,"
            " or pass `--data.default_caption TEXT` or `--data.skip_empty true`."
        )
    if faults or is_empty:
        raise RecipeError(f"{source.name}: " + ("\n".join(faults) or "no image has a caption."))


def _captioned(records: Iterable[Record], layout: Layout, notes: Counter[str]) -> Iterator[Record]:
    for image, caption in records:
        if not caption and layout.default_caption:
            notes["given the default caption"] += 1
            yield image, layout.default_caption
        elif not caption and layout.files.skip_empty:
            notes["images without a caption skipped"] += 1
        else:
            yield image, caption


def _fault(source: ImageSource, reference: str) -> str | None:
    try:
        source.open(reference)
    except RecipeError as error:
        return str(error)
    return None


def _listing(items: list[str], what: str) -> str:
    more = [f"and {len(items) - _MOST_NAMED:,} more"] * (len(items) > _MOST_NAMED)
    return "\n  ".join([f"{len(items):,} image{'s' * (len(items) > 1)} {what}:", *items[:_MOST_NAMED], *more])
