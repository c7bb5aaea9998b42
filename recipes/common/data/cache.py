"""Prepared data on disk, so that memory stays flat and only one rank of a host does the work."""

import hashlib
import inspect
import itertools
import json
import marshal
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import datasets
import pyarrow
from filelock import FileLock

from lightning_hpu import __version__
from lightning_hpu.utilities import replacing

from ..errors import RecipeError

Sample = dict[str, Any]
_SAMPLES_AT_ONCE = 1000


def cached_folder(key: Any, fill: Callable[[Path], object]) -> Path:
    """The folder for `key`, which is JSON. `fill` runs if there is none; a folder that exists is whole."""
    name = hashlib.sha256(json.dumps([__version__, key], default=str).encode()).hexdigest()[:32]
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


def code_key(kind: type, base: type) -> str:
    """Changes with the code of a subclass of `base`, and with the files that define it, where there are any."""
    digest = hashlib.sha256()
    for each in (each for each in kind.__mro__ if issubclass(each, base)):
        with suppress(OSError, TypeError, KeyError):
            digest.update(inspect.getsource(sys.modules[each.__module__]).encode())
        for method in filter(inspect.isfunction, vars(each).values()):
            digest.update(marshal.dumps(method.__code__.replace(co_filename=""), 2))  # later versions are not stable
    return digest.hexdigest()


def chunks(items: Iterable[Any], size: int) -> Iterable[list[Any]]:
    rest = iter(items)
    while chunk := list(itertools.islice(rest, size)):
        yield chunk


def column(samples: Any, name: str) -> Any:
    """One number per sample, as an array."""
    return samples.select_columns(name).with_format("arrow")[:][name].to_numpy().copy()
