import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from typing_extensions import override

from ..common.data import examples, tokens
from ..common.data.cache import Sample, column
from ..common.data.formats import Columns, FileOptions, MissingColumnError
from ..common.data.module import Split, TextDataModule
from ..common.data.records import Record
from ..common.data.sources import Source
from ..common.errors import RecipeError
from .architecture import has_alibi
from .chat import ChatEncoder, with_one_start
from .checks import check_job
from .packing import pack, pack_labelled

_OF_CONVERSATIONS = ("messages_column", "prompt_column", "completion_column")
_EXAMPLE_PROMPTS = (
    "DeepSpeed is a machine learning framework",
    "In Python, a generator is",
    "The three primary colours are",
)


class LLMDataModule(TextDataModule):
    """Documents or conversations packed into rows for training, and prompts to continue.

    Data without the column of documents or prompts holds conversations: `messages`, or `prompt` and `completion`.

    Args:
        text_column: The column of documents.
        max_length: The tokens in a packed row. A longer document goes on in the next; a conversation is cut.
        prompt: One prompt, in place of a file.
        prompt_column: The column of prompts.
        max_input_tokens: Keep only so many tokens of each prompt, from its start.
        chat_template: Send each prompt as a user's message in the tokenizer's chat template.
        system_prompt: For every prompt, and every conversation that has none of its own.
        messages_column: Read conversations from this column, whatever others there are.
        completion_column: The column of answers to the prompts.
    """

    def __init__(
        self,
        *,
        text_column: str = "text",
        max_length: int = 512,
        prompt: str | None = None,
        prompt_column: str = "prompt",
        max_input_tokens: int | None = None,
        chat_template: bool = False,
        system_prompt: str | None = None,
        messages_column: str | None = None,
        completion_column: str = "completion",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if max_length < 2 or (max_input_tokens is not None and max_input_tokens < 1):
            raise RecipeError("`--data.max_length` is at least 2, and `--data.max_input_tokens` at least 1.")
        if prompt is not None and not prompt.strip():
            raise RecipeError("`--data.prompt` is empty.")
        if prompt is not None and (self._files["predict"] or self._hub_names):
            raise RecipeError("Give `--data.prompt` or a file or data set, not both. `--data.prompt null` drops it.")
        self.text_column, self.max_length = text_column, max_length
        self.prompt, self.prompt_column = prompt, prompt_column
        self.max_input_tokens, self.chat_template = max_input_tokens, chat_template or system_prompt is not None
        self.system_prompt = system_prompt
        self.messages_column, self.completion_column = messages_column, completion_column
        self._layouts: dict[Split, Columns] = {}

    @override
    def columns(self, split: Split) -> Columns:
        plain = {"prompt_column": self.prompt_column} if split == "predict" else {"text_column": self.text_column}
        if split not in self._layouts:
            pair = {"prompt_column": self.prompt_column, "completion_column": self.completion_column}
            named = [{"messages_column": name} for name in filter(None, [self.messages_column])]
            usual = [{"messages_column": name} for name in ("messages", "conversations")]
            choices = [pair, plain, *usual] if split == "predict" else [plain, *usual, pair]
            if self.text_column != "text" and split != "predict":
                choices = [plain]
            self._layouts[split] = self._first_present(split, named or choices) or plain
        return self._layouts[split]

    def _first_present(self, split: Split, choices: Sequence[Columns]) -> Columns | None:
        for columns in choices:
            with suppress(MissingColumnError):
                if source := self.given_source(split, columns, self.options):
                    next(iter(source.read(Counter())))
                    return columns
        return choices[0] if self.messages_column else None

    @override
    def given_source(self, split: Split, columns: Columns, options: FileOptions) -> Source | None:
        names = tuple(name for option, name in columns.items() if option in _OF_CONVERSATIONS)
        answers = (self.completion_column,) if split == "predict" else ()
        return super().given_source(split, columns, replace(options, conversations=names, may_be_empty=answers))

    @override
    def example(self, split: Split) -> Iterable[Record]:
        if split == "predict":
            return [(json.dumps(prompt),) for prompt in _EXAMPLE_PROMPTS]
        return zip(examples.paragraphs())

    @override
    def source(self, split: Split) -> Source | None:
        if split == "predict" and (prompt := self.prompt) is not None:
            return Source("The prompt", prompt, lambda _: [(json.dumps(prompt),)])
        return super().source(split)

    @override
    def encode(self, records: Iterable[Record], split: Split, notes: Counter[str]) -> Iterator[Sample]:
        columns = self.columns(split)
        if "text_column" in columns:
            if self.system_prompt is not None:
                raise RecipeError("`--data.system_prompt` is for conversations, but the data has documents.")
            return pack(self._documents(records, notes), self.max_length)
        rows = (dict(zip(columns, map(_parse_cell, record), strict=True)) for record in records)
        encoder = ChatEncoder(self.tokenizer, self.system_prompt, notes)
        if split == "predict":
            return (encoder.prompt(row, self.chat_template, self.max_input_tokens) for row in rows)
        encoded = encoder.examples(rows, self.max_length)
        return pack_labelled(encoded, self.max_length, alone=has_alibi(self.module.base_config))

    def _documents(self, records: Iterable[Record], notes: Counter[str]) -> Iterator[list[int]]:
        if (end := self.tokenizer.eos_token_id) is None:
            raise RecipeError("The tokenizer has no end token to close documents with.")
        for row in tokens.encode(self.tokenizer, (text for (text,) in records)):
            notes.update({"documents": 1, "tokens": len(row)})
            row = with_one_start(self.tokenizer, row)
            yield row if row[-1:] == [end] else [*row, end]

    @override
    def _encoding_key(self) -> Any:
        """Whether conversations share rows depends on the model."""
        return super()._encoding_key(), self.trainer and getattr(self.module, "model_name_or_path", None)

    @property
    def prompt_lengths(self) -> np.ndarray:
        return np.asarray(column(self.samples("predict"), "length"))

    @override
    def setup(self, stage: str) -> None:
        super().setup(stage)
        check_job(self.module, self, stage)

    @override
    def loader(self, samples: Any, split: Split) -> Any:
        if split == "predict":
            return _PromptLoader(samples, self.prompt_lengths, self.batch_size, self.module)
        return self.static_loader(samples, split, collate_fn=_collate, units=column(samples, "tokens"))


class _PromptLoader:
    """Lists of prompts, the longest first. The ranks that share a copy of the model get the same ones."""

    def __init__(self, samples: Any, lengths: np.ndarray, batch_size: int, module: Any) -> None:
        copies, copy = (number // module.tensor_parallel for number in (module.trainer.world_size, module.global_rank))
        self._samples, self._batch_size = samples, batch_size
        self._positions = np.argsort(-lengths, kind="stable")[copy::copies]
        self._batches = -(-len(samples) // (copies * batch_size))

    def __len__(self) -> int:
        return self._batches

    def __iter__(self) -> Iterator[list[Sample]]:
        for index in range(self._batches):
            positions = self._positions[index * self._batch_size :][: self._batch_size].tolist()
            rows = [self._samples[position] | {"position": position} for position in positions]
            # As arrays, or Lightning would search every token for tensors to move.
            yield [row | {"input_ids": np.array(row["input_ids"])} for row in rows]


def _parse_cell(cell: str) -> Any:
    return json.loads(cell.strip() or '""')


def _collate(rows: list[Sample]) -> dict[str, Any]:
    batch = {name: torch.tensor([row[name] for row in rows]) for name in ("input_ids", "labels", "position_ids")}
    return {**batch, "tokens": [row["tokens"] for row in rows]}
