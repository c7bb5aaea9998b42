"""The data module of the text recipes: records from any source, tokenized once, in batches of fixed shape."""

import codecs
import hashlib
import itertools
import json
import os
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities import rank_zero_info
from transformers import AutoTokenizer
from typing_extensions import override

from lightning_hpu.data import StaticLoader

from .. import arguments
from ..errors import RecipeError
from . import code, sources
from .cache import Sample, cached_samples
from .columns import UNREAD, Columns
from .formats import FileFormat, FileOptions
from .records import Record
from .sources import Source

Split = Literal["train", "validation", "test", "predict"]
Paths = str | list[str] | None
MOST_HELD_OUT = 2000
_DIGEST, _RECORDS, _CRLF = "digest", "records", "crlf"
_SPLITS: dict[str, tuple[Split, ...]] = {
    "fit": ("train", "validation"),
    "validate": ("validation",),
    "test": ("test",),
    "predict": ("predict",),
}


class TextDataModule(LightningDataModule):
    """A recipe supplies `columns`, `example`, `encode` and `loader`.

    Args:
        train_file: Text, CSV, TSV, JSON, JSON Lines or Parquet, compressed or not; a list, a folder or a pattern.
        validation_file: By default, a part held out of the training data.
        test_file: By default, the validation data.
        predict_file: The inputs of `predict`.
        dataset_name: A hub data set, as NAME[:CONFIGURATION][@REVISION], or a list to join.
        batch_size: Per device.
        hold_out: The share of the training samples, 2,000 at most, that validates if nothing else is given.
        num_workers: Loader processes per device. They change no result.
        tokenizer_name_or_path: By default, the model's.
        file_format: For files whose names do not say.
        encoding: Of the files.
        delimiter: Of CSV and TSV files. By default, whichever of comma, semicolon, tab and bar the header uses.
        skip_rows: Lines to pass over at the top of each file, such as a title.
        quoted: Whether double quotes enclose cells in CSV and TSV files. If not, they are plain text.
        skip_empty: Skip and count rows with an empty cell, instead of stopping at the first.
        train_split: The name of the data set's split to train on. By default, train.
        validation_split: By default, validation.
        test_split: For `test` and `predict`. By default, test.
        max_samples: Read only the first so many records of each split.
        keep_columns: Columns of the input, such as an id, that `predict` copies into its results.

    Attributes:
        finished: The input positions that `predict` passes over, since an interrupted run has their results.
        digests: A checksum of the records of each split that has been read.
        record_counts: The number of those records.
        notes: What `encode` has counted in them.
    """

    streaming = False

    def __init__(
        self,
        train_file: Paths = None,
        validation_file: Paths = None,
        test_file: Paths = None,
        predict_file: Paths = None,
        dataset_name: Paths = None,
        batch_size: int = 8,
        hold_out: float = 0.05,
        num_workers: int = 0,
        tokenizer_name_or_path: str | None = None,
        file_format: FileFormat | None = None,
        encoding: str = "utf-8-sig",
        delimiter: str | None = None,
        skip_rows: int = 0,
        quoted: bool = True,
        skip_empty: bool = False,
        train_split: str | None = None,
        validation_split: str | None = None,
        test_split: str | None = None,
        max_samples: int | None = None,
        keep_columns: list[str] | None = None,
    ) -> None:
        super().__init__()
        self.save_hyperparameters(logger=False)
        arguments.keep_plain(self, "data.")
        delimiter = "\t" if delimiter in ("tab", r"\t") else delimiter
        if batch_size < 1 or num_workers < 0 or skip_rows < 0:
            raise RecipeError("`--data.batch_size` is at least 1; `num_workers` and `skip_rows` are at least 0.")
        if not 0 <= hold_out <= 0.5:
            raise RecipeError(f"`--data.hold_out` is a share from 0 to 0.5, but it is {hold_out}.")
        if delimiter is not None and len(delimiter) != 1:
            raise RecipeError(f"`--data.delimiter` is one character or 'tab', but it is {delimiter!r}.")
        try:
            codecs.lookup(encoding)
        except LookupError:
            raise RecipeError(
                f"`--data.encoding` is a name such as cp1252, and Python knows no {encoding!r}."
            ) from None
        if max_samples is not None and max_samples < 1:
            raise RecipeError("`--data.max_samples` is at least 1.")
        if (train_split or validation_split or test_split) and not dataset_name:
            raise RecipeError(
                "A split's name needs `--data.dataset_name`. Give files as `--data.train_file` and so on."
            )
        self.batch_size, self.hold_out, self.num_workers = batch_size, hold_out, num_workers
        self.tokenizer_name_or_path = arguments.plain(tokenizer_name_or_path)
        self.max_samples, self.keep_columns = max_samples, tuple(keep_columns or ())
        self.options = FileOptions(file_format, encoding, delimiter, skip_rows, quoted, skip_empty)
        self.finished: set[int] = set()
        self.digests: dict[Split, int] = {}
        self.record_counts: dict[Split, int] = {}
        self.notes: dict[Split, Counter[str]] = {}
        files = {"train": train_file, "validation": validation_file, "test": test_file, "predict": predict_file}
        self._files = {split: arguments.plain(paths) for split, paths in files.items()}
        self._split_names = {"train": train_split, "validation": validation_split, "test": test_split}
        names = arguments.plain(dataset_name)
        self._hub_names = [names] if isinstance(names, str) else names
        self._samples: dict[Split, Any] = {}
        self._has_crlf = False
        self._unfinished: list[int] | None = None
        self._named = {f"{UNREAD}the column {name!r}" for name in self.keep_columns}

    def columns(self, split: Split) -> Columns:
        """The columns of a record, each under the option that renames it."""
        raise NotImplementedError

    def example(self, split: Split) -> Iterable[Record]:
        """The records to train on or to predict when no data is given."""
        raise NotImplementedError

    def encode(self, records: Iterable[Record], split: Split, notes: Counter[str]) -> Iterator[Sample]:
        """Tokenize. What is cut is counted in `notes`, under words such as "texts truncated"."""
        raise NotImplementedError

    def loader(self, samples: Any, split: Split) -> StaticLoader:
        """Call `static_loader` with the recipe's collate function."""
        raise NotImplementedError

    @property
    def data_version(self) -> int:
        """The format in which this data's preparation last changed; see `migration`."""
        return 3 if self._has_crlf or any(map(sources.is_local, self._hub_names or ())) else 2

    @property
    def module(self) -> Any:
        if self.trainer is None or self.trainer.lightning_module is None:
            raise RecipeError("Pass this data module to a Trainer, or give it `tokenizer_name_or_path`.")
        return self.trainer.lightning_module

    @cached_property
    def tokenizer(self) -> Any:
        name = self.tokenizer_name_or_path or getattr(self.module, "tokenizer_name", self.module.model_name_or_path)
        trust = self.trainer is not None and getattr(self.module, "trust_remote_code", False)
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trust)
        if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:  # what Transformers makes of missing files
            raise RecipeError(f"{name} has no tokenizer. Name one with `--data.tokenizer_name_or_path`.")
        return tokenizer

    @property
    def seed(self) -> int:
        return int(os.environ.get("PL_GLOBAL_SEED", "0"))

    def source(self, split: Split) -> Source | None:
        if source := self.given_source(split, self.columns(split), self.options):
            return source
        if split in ("train", "predict") and not (self._hub_names or any(self._files.values())):
            return sources.from_example(split, lambda: self.example(split))
        return None

    def given_source(self, split: Split, columns: Columns, options: FileOptions) -> Source | None:
        """From the user's files or data set."""
        if paths := self._files[split]:
            try:
                return sources.from_files(paths, columns, options)
            except RecipeError as error:
                raise RecipeError(f"`--data.{split}_file` {error}") from None
        if self._hub_names:
            return sources.from_hub(self._hub_names, self.split_name(split), columns, options, self.streaming)
        return None

    def split_name(self, split: Split) -> str:
        """In the hub data set."""
        split = "test" if split == "predict" else split
        if (name := self._split_names[split]) is None:
            return split
        known = {known for data_set in self._hub_names for known in sources.text_splits(data_set, self.streaming)}
        if name not in known:
            raise RecipeError(
                f"The data set has no split {name!r}. Give `--data.{split}_split` one of {sorted(known)}."
            )
        return name

    def samples(self, split: Split) -> Any:
        """A split, tokenized. None if there is nothing to validate on."""
        if split in self._samples:
            return self._samples[split]
        if source := self.source(split):
            self._samples[split] = self.prepare(self.limited(source), split)
            if split == "train" and self.hold_out and self.source("validation") is None:
                self._samples["train"], held_out = self.divide(self._samples["train"])
                self._samples["validation"] = self.arrange(held_out, "validation")
            self._samples[split] = self.arrange(self._samples[split], split)
        elif split == "test":
            self._samples[split] = self.samples("validation")
            rank_zero_info("No `--data.test_file` is given, so the test runs on the validation data.")
        elif split == "validation":
            if self.hold_out and self.source("train"):
                self.samples("train")
        else:
            raise self._no_data(split)
        return self._samples.get(split)

    def arrange(self, samples: Any, split: Split) -> Any:
        """Join samples into rows, where that must wait until some are held out."""
        return samples

    def limited(self, source: Source) -> Source:
        if self.max_samples is None:
            return source
        return replace(
            source,
            name=f"{source.name}, first {self.max_samples:,} records",
            key=[source.key, self.max_samples],
            read=lambda notes: itertools.islice(source.read(notes), self.max_samples),
        )

    def prepare(self, source: Source, split: Split) -> Any:
        def make(notes: Counter[str]) -> Iterator[Sample]:
            return self.encode(_digested(source.read(notes), notes), split, notes)

        kind = type(self).__qualname__, code.of_subclass(type(self), TextDataModule)
        samples, notes = cached_samples([kind, split, source.key, self._encoding_key(split)], make)
        self.digests[split], self.record_counts[split] = notes.pop(_DIGEST, 0), notes.pop(_RECORDS, 0)
        self._has_crlf |= bool(notes.pop(_CRLF, 0)) and split in ("train", "predict")
        self.notes[split] = notes
        self.announce(source, {"samples": len(samples), **notes})
        return samples

    def kept_columns(self, split: Split = "predict") -> Iterator[dict[str, Any]]:
        """Give the `keep_columns` of each record of a split, in input order."""
        if not (names := self.keep_columns):
            return itertools.repeat({})
        columns = self.columns(split)
        if "prediction" in names or set(names) & set(columns.values()):
            raise RecipeError(f"`--data.keep_columns` takes columns other than {['prediction', *columns.values()]}.")
        kept = {f"keep_columns {name}": name for name in names}
        if (given := self.given_source(split, {**columns, **kept}, replace(self.options, kept=names))) is None:
            raise RecipeError(f"`--data.keep_columns` needs `--data.{split}_file` or `--data.dataset_name`.")
        source = self.limited(given)
        table, _ = cached_samples(
            source.key, lambda notes: ({"cells": row[-len(names) :]} for row in source.read(notes))
        )
        return (dict(zip(names, map(json.loads, row["cells"]), strict=True)) for row in table)

    def unfinished(self, samples: Any) -> Any:
        """The samples that `predict` has left to do. `input_position` tells where each was."""
        if not self.finished:
            self._unfinished = None
            return samples
        # With nothing to do, Lightning would skip the hooks that complete the output.
        self._unfinished = [at for at in range(len(samples)) if at not in self.finished] or [len(samples) - 1]
        return samples.select(self._unfinished)

    def input_position(self, position: int) -> int:
        return position if self._unfinished is None else self._unfinished[position]

    def announce(self, source: Source, notes: dict[str, int]) -> None:
        """Print the counts, and name what is not read, unless another split has done so."""
        counts = (f"{count:,} {what}" for what, count in notes.items() if count and not what.startswith(UNREAD))
        rank_zero_info(f"{source.name}: {', '.join(counts)}.")
        if unread := [what for what in notes if what.startswith(UNREAD) and what not in self._named]:
            self._named.update(unread)
            rank_zero_info(f"Not read: {', '.join(what.removeprefix(UNREAD) for what in unread)}.")

    def divide(self, samples: Any) -> tuple[Any, Any]:
        """Samples to train on, and evenly spaced ones to validate on."""
        held_out = self.held_out(len(samples))
        return samples.select(np.delete(np.arange(len(samples)), held_out)), samples.select(held_out)

    def held_out(self, total: int) -> np.ndarray:
        """Choose the positions of those that validate, among so many."""
        if total < 2:
            raise RecipeError("One sample cannot be split. Give `--data.validation_file`, or `--data.hold_out 0`.")
        count = min(max(1, round(total * self.hold_out)), MOST_HELD_OUT)
        rank_zero_info(f"{count:,} of them are held out for validation; `--data.validation_file` replaces them.")
        return (np.arange(1, count + 1) * total) // count - 1

    def static_loader(self, samples: Any, split: Split, **options: Any) -> StaticLoader:
        is_training = split == "train"
        return StaticLoader(
            samples,
            self.batch_size,
            shuffle=is_training and hasattr(samples, "__getitem__"),
            seed=self.seed,
            accumulate_grad_batches=self.trainer.accumulate_grad_batches if is_training and self.trainer else 1,
            num_workers=self.num_workers,
            **options,
        )

    def _encoding_key(self, split: Split) -> Any:
        """Whatever `encode` may depend on: the tokenizer, and a recipe's own arguments."""
        tokenizer = self.tokenizer
        backend = getattr(tokenizer, "backend_tokenizer", None)
        if backend is not None:  # the settings of the last call linger in it
            backend.no_truncation()
            backend.no_padding()
        rules = backend.to_str() if backend is not None else str(sorted(tokenizer.get_vocab().items()))
        own = {name: value for name, value in self.hparams.items() if name not in _SHARED_ARGUMENTS}
        return hashlib.sha256(rules.encode()).hexdigest(), tokenizer.special_tokens_map, tokenizer.chat_template, own

    @override
    def setup(self, stage: str) -> None:
        for split in _SPLITS[stage]:
            if self.samples(split) is None and stage != "fit":
                raise self._no_data(split)
        if stage == "predict":
            self.kept_columns()  # a column that is missing is named before the work begins

    def _no_data(self, split: Split) -> RecipeError:
        other = f", or name a split with `--data.{split.replace('predict', 'test')}_split`" * bool(self._hub_names)
        return RecipeError(f"There is no {split} data. Give `--data.{split}_file`{other}.")

    def _loader(self, split: Split) -> Any:
        samples = self.samples(split)
        return [] if samples is None else self.loader(samples, split)

    @override
    def train_dataloader(self) -> Any:
        return self._loader("train")

    @override
    def val_dataloader(self) -> Any:
        return self._loader("validation")

    @override
    def test_dataloader(self) -> Any:
        return self._loader("test")

    @override
    def predict_dataloader(self) -> Any:
        return self._loader("predict")


def _digested(records: Iterable[Record], notes: Counter[str]) -> Iterator[Record]:
    for record in records:
        notes[_DIGEST] = zlib.crc32("\0".join([*record, ""]).encode(errors="replace"), notes[_DIGEST])
        notes[_RECORDS] += 1
        notes[_CRLF] += any("\r" in cell for cell in record)
        yield record


_SHARED_ARGUMENTS = {*TextDataModule.__init__.__annotations__, "_instantiator"}
