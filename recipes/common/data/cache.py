"""Prepared data on disk, so that memory stays flat and only one rank of a host does the work."""

import hashlib
import itertools
import json
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import datasets
import pyarrow
from filelock import FileLock

from lightning_hpu.utilities import replacing

from ..errors import RecipeError
from . import code

Sample = dict[str, Any]
_SAMPLES_AT_ONCE = 1000


def cached_folder(key: Any, fill: Callable[[Path], object]) -> Path:
    """The folder for `key`, which is JSON. `fill` runs if there is none; a folder that exists is whole."""
    name = hashlib.sha256(json.dumps([code.of_recipes(), key], default=str).encode()).hexdigest()[:32]
    folder = Path(datasets.config.HF_DATASETS_CACHE, "lightning_hpu", name)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            with replacing(folder) as partial:
                partial.mkdir()
                fill(partial)
    return folder


def cached_samples(key: Any, make: Callable[[Counter[str]], Iterable[Sample]]) -> tuple[Any, Counter[str]]:
    """What `make(notes)` yields, as a memory-mapped `datasets.Dataset`; and its notes."""

    def fill(folder: Path) -> None:
        notes: Counter[str] = Counter()
        batches = map(pyarrow.RecordBatch.from_pylist, chunks(make(notes), _SAMPLES_AT_ONCE))
        if (first := next(batches, None)) is None:
            raise RecipeError("The tokenizer finds no token in the text. Check the data and the tokenizer.")
        with pyarrow.ipc.new_stream(str(folder / "samples.arrow"), first.schema) as writer:
            for batch in itertools.chain([first], batches):
                writer.write_batch(batch)
        (folder / "notes.json").write_text(json.dumps(notes))

    folder = cached_folder(key, fill)
    notes = Counter(json.loads((folder / "notes.json").read_text()))
    return datasets.Dataset.from_file(str(folder / "samples.arrow")), notes


def chunks(items: Iterable[Any], size: int) -> Iterable[list[Any]]:
    rest = iter(items)
    while chunk := list(itertools.islice(rest, size)):
        yield chunk


def column(samples: Any, name: str) -> Any:
    """One number per sample, as an array."""
    return samples.select_columns(name).with_format("arrow")[:][name].to_numpy(zero_copy_only=False).copy()
