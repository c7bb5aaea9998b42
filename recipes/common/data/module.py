"""The data module of the text recipes: records from any source, tokenized once, in batches of fixed shape."""

import codecs
import hashlib
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, Literal

import numpy as np
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities import rank_zero_info
from transformers import AutoTokenizer
from typing_extensions import override

from lightning_hpu.data import StaticLoader

from ..errors import RecipeError
from . import sources
from .cache import Sample, cached_samples
from .formats import Columns, FileFormat, FileOptions
from .records import Record
from .sources import Source

Split = Literal["train", "validation", "test", "predict"]
Paths = str | list[str] | None
MOST_HELD_OUT = 2000
_SPLITS: dict[str, tuple[Split, ...]] = {
    "fit": ("train", "validation"),
    "validate": ("validation",),
    "test": ("test",),
    "predict": ("predict",),
}


class TextDataModule(LightningDataModule):
    """A recipe supplies `columns`, `example`, `encode` and `loader`.

    Args:
        train_file: Text, CSV, TSV, JSON, JSON Lines or Parquet, compressed or not; a list or a folder of them.
        validation_file: By default, a part held out of the training data.
        test_file: By default, the validation data.
        predict_file: The inputs of `predict`.
        dataset_name: A hub data set, as NAME or NAME:CONFIGURATION, or a list to join. `predict` reads its test split.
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
    ) -> None:
        super().__init__()
        self.save_hyperparameters(logger=False)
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
        self.batch_size, self.hold_out, self.num_workers = batch_size, hold_out, num_workers
        self.tokenizer_name_or_path = tokenizer_name_or_path
        self.options = FileOptions(file_format, encoding, delimiter, skip_rows, quoted, skip_empty)
        self._files = {"train": train_file, "validation": validation_file, "test": test_file, "predict": predict_file}
        self._hub_names = [dataset_name] if isinstance(dataset_name, str) else dataset_name
        self._samples: dict[Split, Any] = {}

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
    def module(self) -> Any:
        if self.trainer is None or self.trainer.lightning_module is None:
            raise RecipeError("Pass this data module to a Trainer, or give it `tokenizer_name_or_path`.")
        return self.trainer.lightning_module

    @cached_property
    def tokenizer(self) -> Any:
        name = self.tokenizer_name_or_path or self.module.model_name_or_path
        trust = self.trainer is not None and getattr(self.module, "trust_remote_code", False)
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trust)
        if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:  # what Transformers makes of missing files
            raise RecipeError(f"{name} has no tokenizer. Name one with `--data.tokenizer_name_or_path`.")
        return tokenizer

    @property
    def seed(self) -> int:
        return int(os.environ.get("PL_GLOBAL_SEED", "0"))

    def source(self, split: Split) -> Source | None:
        if paths := self._files[split]:
            return sources.from_files(paths, self.columns(split), self.options)
        if self._hub_names:
            name = "test" if split == "predict" else split
            return sources.from_hub(self._hub_names, name, self.columns(split), self.options, self.streaming)
        if split in ("train", "predict") and not any(self._files.values()):
            return sources.from_example(split, lambda: self.example(split))
        return None

    def samples(self, split: Split) -> Any:
        """A split, tokenized. None if there is nothing to validate on."""
        if split in self._samples:
            return self._samples[split]
        if source := self.source(split):
            self._samples[split] = self.prepare(source, split)
            if split == "train" and self.hold_out and self.source("validation") is None:
                self._samples["train"], self._samples["validation"] = self.divide(self._samples["train"])
        elif split == "test":
            self._samples[split] = self.samples("validation")
            rank_zero_info("No `--data.test_file` is given, so the test runs on the validation data.")
        elif split == "validation":
            if self.hold_out and self.source("train"):
                self.samples("train")
        else:
            raise RecipeError(f"There is no {split} data. Give `--data.{split}_file`.")
        return self._samples.get(split)

    def prepare(self, source: Source, split: Split) -> Any:
        samples, notes = cached_samples(
            [type(self).__qualname__, split, source.key, self._encoding_key()],
            lambda notes: self.encode(source.read(notes), split, notes),
        )
        self.announce(source, {"samples": len(samples), **notes})
        return samples

    def announce(self, source: Source, counts: dict[str, int]) -> None:
        rank_zero_info(f"{source.name}: {', '.join(f'{count:,} {what}' for what, count in counts.items() if count)}.")

    def divide(self, samples: Any) -> tuple[Any, Any]:
        """Samples to train on, and evenly spaced ones to validate on."""
        if len(samples) < 2:
            raise RecipeError("One sample cannot be split. Give `--data.validation_file`, or `--data.hold_out 0`.")
        count = min(max(1, round(len(samples) * self.hold_out)), MOST_HELD_OUT)
        held_out = (np.arange(1, count + 1) * len(samples)) // count - 1
        rank_zero_info(f"{count:,} of them are held out for validation; `--data.validation_file` replaces them.")
        return samples.select(np.delete(np.arange(len(samples)), held_out)), samples.select(held_out)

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

    def _encoding_key(self) -> Any:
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
                raise RecipeError(f"There is no {split} data. Give `--data.{split}_file`.")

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


_SHARED_ARGUMENTS = {*TextDataModule.__init__.__annotations__, "_instantiator"}
