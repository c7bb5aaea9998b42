import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
from typing_extensions import override

from lightning_hpu.data import LengthBuckets, StaticLoader

from ..common.data import examples, tokens
from ..common.data.cache import Sample, column
from ..common.data.columns import Columns
from ..common.data.module import Split, TextDataModule
from ..common.data.records import Record
from ..common.errors import RecipeError
from ..common.tensors import IGNORED

_EXAMPLE_PREDICTIONS = 8


class T5DataModule(TextDataModule):
    """Texts and their summaries, grouped by length and padded to a few lengths chosen from the data.

    Args:
        text_column: The column to summarise.
        summary_column: The column of reference summaries.
        prefix: Goes before each text, and tells T5 the task.
        max_source_length: Longer texts are cut to this many tokens, and counted.
        max_target_length: The same for summaries. ROUGE is against the whole summary.
        source_buckets: How many lengths texts are padded to.
        target_buckets: The same for summaries. A card compiles a graph for each pair of lengths.
    """

    def __init__(
        self,
        *,
        text_column: str = "text",
        summary_column: str = "summary",
        prefix: str = "summarize: ",
        max_source_length: int = 512,
        max_target_length: int = 128,
        source_buckets: int = 4,
        target_buckets: int = 2,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if min(max_source_length, max_target_length) < 2 or min(source_buckets, target_buckets) < 1:
            raise RecipeError("`--data.max_*_length` are at least 2, and `--data.*_buckets` at least 1.")
        self.text_column, self.summary_column, self.prefix = text_column, summary_column, prefix
        self.max_source_length, self.max_target_length = max_source_length, max_target_length
        self.source_buckets, self.target_buckets = source_buckets, target_buckets

    @override
    def columns(self, split: Split) -> Columns:
        summary = {} if split == "predict" else {"summary_column": self.summary_column}
        return {"text_column": self.text_column, **summary}

    @override
    def example(self, split: Split) -> Iterable[Record]:
        if split == "predict":
            return ((text,) for text, _ in itertools.islice(examples.summaries(), _EXAMPLE_PREDICTIONS))
        return examples.summaries()

    @override
    def encode(self, records: Iterable[Record], split: Split, notes: Counter[str]) -> Iterator[Sample]:
        for chunk in tokens.in_batches(records, lambda record: sum(map(len, record))):
            texts = [record[0] for record in chunk]
            sources = self._tokenize([self.prefix + text for text in texts], self.max_source_length, "texts", notes)
            samples = [{"source": source, "source_length": len(source)} for source in sources]
            if split == "predict":
                yield from ({**sample, "text": text} for sample, text in zip(samples, texts, strict=True))
                continue
            summaries = [record[1] for record in chunk]
            targets = self._tokenize(summaries, self.max_target_length, "summaries", notes)
            for sample, target, summary in zip(samples, targets, summaries, strict=True):
                yield {**sample, "target": target, "target_length": len(target), "summary": summary}

    def _tokenize(self, texts: list[str], limit: int, what: str, notes: Counter[str]) -> list[Any]:
        rows = list(tokens.encode(self.tokenizer, texts, limit=limit))
        notes[f"{what} truncated to {limit} tokens"] += sum(len(row) > limit for row in rows)
        return [np.array(row[:-1][: limit - 1] + row[-1:], np.int32) for row in rows]  # keeps the end token

    @override
    def loader(self, samples: Any, split: Split) -> StaticLoader:
        samples = self.unfinished(samples) if split == "predict" else samples
        source_lengths = column(samples, "source_length")
        sources = LengthBuckets.from_lengths(source_lengths, self.source_buckets)
        collate = partial(_collate, self.tokenizer.pad_token_id, sources)
        if split == "predict":
            return self.static_loader(samples, split, collate_fn=partial(collate, None), lengths=source_lengths)
        target_lengths = column(samples, "target_length")
        targets = LengthBuckets.from_lengths(target_lengths, self.target_buckets)
        # Within a bucket the texts cost the same, so there the summaries decide who shares a batch.
        order = np.searchsorted(sources.sizes, source_lengths) * (targets.sizes[-1] + 1) + target_lengths
        return self.static_loader(
            samples, split, collate_fn=partial(collate, targets), lengths=order, units=target_lengths
        )


def _collate(pad: int, sources: LengthBuckets, targets: LengthBuckets | None, samples: list[Sample]) -> dict[str, Any]:
    batch: dict[str, Any] = {
        "input_ids": sources.pad([sample["source"] for sample in samples], pad),
        "attention_mask": sources.pad([[1] * sample["source_length"] for sample in samples]),
    }
    if targets is None:
        return batch | {"text": [sample["text"] for sample in samples]}
    labels = targets.pad([sample["target"] for sample in samples], IGNORED)
    return batch | {"labels": labels, "summary": [sample["summary"] for sample in samples]}
