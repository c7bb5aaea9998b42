import itertools
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch.utilities import rank_zero_info
from torch.utils.data import default_collate
from typing_extensions import override

from lightning_hpu.data import StaticLoader

from ..common.data import examples, tokens
from ..common.data.cache import Sample, cached_folder, column
from ..common.data.columns import Columns
from ..common.data.module import MOST_HELD_OUT, Split, TextDataModule
from ..common.data.records import Record
from ..common.data.sources import Source
from ..common.errors import RecipeError
from .blocks import BlockStream, MaskedBlocks, Masker, cut_blocks
from .tokenizer import from_vocabulary, train_vocabulary

_DEFAULT_VOCABULARY = 8000
_EXAMPLE_QUESTIONS = ("The function returns the {} of the object.", "Raise an {} if the file does not exist.")


class BertDataModule(TextDataModule):
    """Text, joined and cut into masked blocks of one length.

    Args:
        text_column: The column to read, in files that have columns.
        max_length: Tokens per block, with the first and the last special one.
        mask_probability: The share of each block that the model must predict.
        vocab_size: Train a new tokenizer of this size on the training text. The default without a model is 8,000.
        streaming: Tokenize the training text while training, with no copy on disk.
    """

    def __init__(
        self,
        *,
        text_column: str = "text",
        max_length: int = 128,
        mask_probability: float = 0.15,
        vocab_size: int | None = None,
        streaming: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if max_length < 3 or not 0 < mask_probability <= 1:
            raise RecipeError("`--data.max_length` is at least 3, and `mask_probability` is above 0 and at most 1.")
        if vocab_size is not None and self.tokenizer_name_or_path:
            raise RecipeError("`--data.vocab_size` trains a new tokenizer. Drop it, or `tokenizer_name_or_path`.")
        self.text_column, self.max_length, self.mask_probability = text_column, max_length, mask_probability
        self.vocab_size, self.streaming = vocab_size, streaming
        self.vocabulary: list[str] | None = None  # of a tokenizer trained here; checkpoints keep it

    @property
    def has_own_tokenizer(self) -> bool:
        return bool(
            self.vocabulary or self.vocab_size or not (self.tokenizer_name_or_path or self.module.model_name_or_path)
        )

    @cached_property
    def tokenizer(self) -> Any:
        if not self.has_own_tokenizer:
            return super().tokenizer
        self.vocabulary = self.vocabulary or self._train_vocabulary()
        return from_vocabulary(self.vocabulary)

    def _train_vocabulary(self) -> list[str]:
        size, source = self.vocab_size or _DEFAULT_VOCABULARY, self.source("train")
        if source is None:
            raise RecipeError(
                "There is no model, and no text to train a tokenizer on. Give `--model.model_name_or_path`."
            )

        def fill(folder: Path) -> None:
            rank_zero_info(f"Training a tokenizer of {size:,} tokens on {source.name}.")
            vocabulary = train_vocabulary(lambda: (text for (text,) in self.limited(source).read(Counter())), size)
            (folder / "tokens.json").write_text(json.dumps(vocabulary))

        return list(
            json.loads(
                (cached_folder(["vocabulary", self.limited(source).key, size], fill) / "tokens.json").read_text()
            )
        )

    @override
    def state_dict(self) -> dict[str, Any]:
        return {"vocabulary": self.vocabulary} if self.vocabulary else {}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict["vocabulary"] != self.vocabulary:
            self.vocabulary = state_dict["vocabulary"]
            self._samples.clear()
            for name in ("tokenizer", "masker"):
                vars(self).pop(name, None)

    @cached_property
    def masker(self) -> Masker:
        if self.tokenizer.mask_token_id is None:
            raise RecipeError(f"The tokenizer of {self.tokenizer.name_or_path} has no mask token. Name a BERT model.")
        if None in (self.tokenizer.cls_token_id, self.tokenizer.sep_token_id, self.tokenizer.pad_token_id):
            raise RecipeError(f"The tokenizer of {self.tokenizer.name_or_path} lacks a first, last or padding token.")
        return Masker(self.tokenizer, self.max_length, self.mask_probability)

    @override
    def columns(self, split: Split) -> Columns:
        return {"text_column": self.text_column}

    @override
    def example(self, split: Split) -> Iterable[Record]:
        if split == "predict":
            return [(question.format(self.tokenizer.mask_token),) for question in _EXAMPLE_QUESTIONS]
        return zip(examples.paragraphs())

    @override
    def encode(self, records: Iterable[Record], split: Split, notes: Counter[str]) -> Iterator[Sample]:
        texts = (text for (text,) in records)
        if split == "predict":
            return (self._question(text, notes) for text in texts)
        return cut_blocks(texts, self.tokenizer, self.max_length - 2)

    def _question(self, text: str, notes: Counter[str]) -> Sample:
        mask, (whole,) = self.tokenizer.mask_token_id, tokens.encode(self.tokenizer, [text], limit=self.max_length)
        ids = whole[:-1][: self.max_length - 1] + whole[-1:]
        notes[f"texts truncated to {self.max_length} tokens"] += len(ids) < len(whole)
        count = max(whole.count(mask), text.count(self.tokenizer.mask_token))
        if not count:
            raise RecipeError(
                f"{text[:60]!r} has no {self.tokenizer.mask_token}. Put one where a word is to be filled in."
            )
        if count > min(ids.count(mask), self.masker.slots):
            raise RecipeError(
                f"{text[:60]!r} has a mask beyond the block, or too many masks. Raise `--data.max_length`."
            )
        return {"text": text, "tokens": ids}

    @override
    def prepare(self, source: Source, split: Split) -> Any:
        if not (self.streaming and split == "train"):
            return super().prepare(source, split)
        announce = partial(self.announce, source)
        return BlockStream(lambda notes: self.encode(source.read(notes), split, notes), self.seed, announce)

    @override
    def divide(self, samples: Any) -> tuple[Any, Any]:
        if not isinstance(samples, BlockStream):
            return super().divide(samples)
        # A stream's length is unknown, so its start supplies the validation blocks.
        held_out = range(1, round(1 / self.hold_out) * MOST_HELD_OUT, round(1 / self.hold_out))
        blocks = list(itertools.islice(samples.read(Counter()), held_out.start, held_out.stop, held_out.step))
        rank_zero_info(f"{len(blocks):,} blocks are held out for validation; `--data.validation_file` replaces them.")

        def read(notes: Counter[str]) -> Iterator[Sample]:
            return (block for index, block in enumerate(samples.read(notes)) if index not in held_out)

        return BlockStream(read, self.seed, samples.announce), blocks or None

    @override
    def loader(self, samples: Any, split: Split) -> StaticLoader:
        masker = self.masker
        if split == "predict":
            return self.static_loader(self.unfinished(samples), split, collate_fn=self._collate_questions)
        if isinstance(samples, BlockStream):
            collate = partial(_collate_stream, masker)
            return self.static_loader(samples, split, collate_fn=collate, units=lambda row: masker.count(len(row[0])))
        if split != "train":
            return self.static_loader(MaskedBlocks(samples, masker, None), split)
        counts = masker.count(column(samples, "length"))
        return self.static_loader(MaskedBlocks(samples, masker, self.seed), split, units=counts)

    def _collate_questions(self, samples: list[Sample]) -> dict[str, Any]:
        rows = []
        for sample in samples:
            positions = np.flatnonzero(np.array(sample["tokens"]) == self.tokenizer.mask_token_id)
            rows.append({**self.masker.padded(sample["tokens"], positions, []), "text": sample["text"]})
        return dict(default_collate(rows))


def _collate_stream(masker: Masker, rows: list[Any]) -> Any:
    return default_collate(list(itertools.starmap(masker, rows)))
