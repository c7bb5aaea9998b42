import json
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_info
from typing_extensions import override

from ..common.arguments import LIMITS
from ..common.data import examples, tokens
from ..common.data.cache import Sample, cached_samples, column
from ..common.data.columns import Columns
from ..common.data.formats import FileOptions
from ..common.data.module import Split, TextDataModule
from ..common.data.records import Record
from ..common.data.sources import Source
from ..common.errors import RecipeError
from . import layouts
from .architecture import context_length, has_alibi
from .chat import THINKING_ANSWERS, ChatEncoder, end_token, with_one_start
from .checks import check_job
from .packing import Piece, cut, fill_rows, pack
from .template import ChatTemplate

_TUNED_WITH = "tuned_with_chat_template_kwargs"  # in the tokenizer's config and in a checkpoint; None after documents
_USUAL_LENGTH = 512  # of a row
_LENGTH_STEP = 128  # a length that is chosen from the data is a multiple of this
_EXAMPLE_PROMPTS = (
    "DeepSpeed is a machine learning framework",
    "In Python, a generator is",
    "The three primary colours are",
)


class LLMDataModule(TextDataModule):
    """Documents or conversations packed into rows for training, and prompts to continue.

    Data without the column of documents or prompts holds conversations: `messages`, `prompt` and `completion`, or
    the columns of Alpaca or ShareGPT.

    Args:
        text_column: The column of documents. With None, conversations are read even if there is a column `text`.
        max_length: The tokens in a packed row. A longer document goes on in the next; a conversation is cut. By
            default 512, or as many as the longest conversation needs, within the model's context.
        prompt: One prompt, in place of a file.
        prompt_column: The column of prompts.
        max_input_tokens: Keep only so many tokens of each prompt, from its start.
        chat_template: Send each prompt as a user's message in the tokenizer's chat template. By default, if `fit` has
            tuned the model on conversations.
        system_prompt: For every prompt, and every conversation that has none of its own.
        messages_column: Read conversations from this column, whatever others there are.
        completion_column: The column of answers to the prompts.
        system_column: The column of system prompts, if the data has one.
        tools_column: The column of the tools that a conversation may call, if the data has one.
        chat_template_kwargs: Options for the chat template, such as `{"enable_thinking": false}`.
    """

    def __init__(
        self,
        *,
        text_column: str | None = "text",
        max_length: int | None = None,
        prompt: str | None = None,
        prompt_column: str = "prompt",
        max_input_tokens: int | None = None,
        chat_template: bool | None = None,
        system_prompt: str | None = None,
        messages_column: str | None = None,
        completion_column: str = "completion",
        system_column: str | None = "system",
        tools_column: str | None = "tools",
        chat_template_kwargs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if (max_length is not None and max_length < 2) or (max_input_tokens is not None and max_input_tokens < 1):
            raise RecipeError("`--data.max_length` is at least 2, and `--data.max_input_tokens` at least 1.")
        if prompt is not None and not prompt.strip():
            raise RecipeError("`--data.prompt` is empty.")
        if prompt is not None and (self._files["predict"] or self._hub_names):
            raise RecipeError("Give `--data.prompt` or a file or data set, not both. `--data.prompt null` drops it.")
        self.max_length, self.prompt, self.max_input_tokens = max_length, prompt, max_input_tokens
        self.chat_template, self.system_prompt = chat_template, system_prompt
        self.chat_template_kwargs = dict(chat_template_kwargs or {})
        self._names = layouts.Names(
            text_column, prompt_column, completion_column, messages_column, system_column, tools_column
        )
        self._layouts: dict[Split, Columns] = {}

    @override
    def columns(self, split: Split) -> Columns:
        if split not in self._layouts:
            names = tuple(self._names.candidates(split == "predict"))
            any_of = replace(self.options, optional=names, kept=names)
            source = super().given_source(split, dict(zip(names, names, strict=True)), any_of)
            first = next(iter(source.read(Counter()))) if source else ()
            present = [name for name, cell in zip(names, first, strict=False) if cell]
            self._layouts[split] = self._names.choose(present, split == "predict")
        return self._layouts[split]

    @override
    def given_source(self, split: Split, columns: Columns, options: FileOptions) -> Source | None:
        return super().given_source(split, columns, layouts.file_options(columns, options, split == "predict"))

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

    @property
    @override
    def data_version(self) -> int:
        return super().data_version if "train" in self._samples and self._packs_at_once("train") else 3

    @property
    def _tuned_with(self) -> dict[str, Any] | None:
        """The template's options if the model was last tuned on conversations, so that it is prompted the same way."""
        options: dict[str, Any] | None = self.tokenizer.init_kwargs.get(_TUNED_WITH)
        return options

    def _record_tuning(self) -> None:
        notes, options = self.notes["train"], None
        if self.trains_on_conversations and self.tokenizer.chat_template:
            thinks = 2 * notes[THINKING_ANSWERS] > notes["answers"]
            options = self.chat_template_kwargs | ({"enable_thinking": True} if thinks else {})
        if options != self._tuned_with:
            self.tokenizer.init_kwargs[_TUNED_WITH] = options

    @override
    def state_dict(self) -> dict[str, Any]:
        return {_TUNED_WITH: self._tuned_with}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        is_training = self.trainer is not None and self.trainer.state.fn == "fit"  # then its own data decides
        if not is_training and state_dict[_TUNED_WITH] != self._tuned_with:
            self.tokenizer.init_kwargs[_TUNED_WITH] = state_dict[_TUNED_WITH]
            self._samples.pop("predict", None)

    def _options_for(self, split: Split) -> dict[str, Any]:
        return ((self._tuned_with or {}) if split == "predict" else {}) | self.chat_template_kwargs

    def template(self, split: Split) -> ChatTemplate:
        template = ChatTemplate(self.tokenizer, self._options_for(split))
        if split != "predict" or self._tuned_with is not None:
            template.complete()
        return template

    @override
    def encode(self, records: Iterable[Record], split: Split, notes: Counter[str]) -> Iterator[Sample]:
        columns, options = self.columns(split), self._options_for(split)
        if "text_column" in columns:
            length = self.max_length or min(_USUAL_LENGTH, self._context)
            documents = self._documents(records, notes)
            return pack(documents, length) if self._packs_at_once(split) else map(_stored, cut(documents, length))
        conversations: Iterator[layouts.Conversation]
        conversations = (layouts.conversation(columns, record, self.system_prompt, options) for record in records)
        if columns.get("prompt_column", self._names.prompt) != self._names.prompt and not self.tokenizer.chat_template:
            conversations = map(layouts.with_blank_line, conversations)
        encoder = ChatEncoder(self.tokenizer, template := self.template(split), notes)
        if split != "predict":
            return map(_stored, encoder.pieces(conversations, self.max_length or self._context))
        is_bare = "completion_column" not in columns and columns.get("prompt_column") == self._names.prompt
        as_text = not self.chat_template and (is_bare or not self.tokenizer.chat_template)
        follows_fit = self.chat_template is None and self._tuned_with is not None

        def is_text(one: layouts.Conversation) -> bool:
            return as_text and (not follows_fit or template.is_rendered(one.messages[0]["content"]))

        return (encoder.prompt(at, one, is_text(one), self.max_input_tokens) for at, one in enumerate(conversations))

    def _documents(self, records: Iterable[Record], notes: Counter[str]) -> Iterator[list[int]]:
        if self.system_prompt is not None:
            raise RecipeError("`--data.system_prompt` is for conversations, but the data has documents.")
        end = end_token(self.tokenizer)
        for row in tokens.encode(self.tokenizer, (text for (text,) in records)):
            notes.update({"documents": 1, "tokens": len(row)})
            row = with_one_start(self.tokenizer, row)
            yield row if row[-1:] == [end] else [*row, end]

    @property
    def _context(self) -> int:
        return (self.trainer and context_length(self.module.base_config)) or LIMITS["max_length"]

    @property
    def _shares_rows(self) -> bool:
        return not (self.trainer and has_alibi(self.module.base_config))

    def _packs_at_once(self, split: Split) -> bool:
        """Tell whether the rows' length is known beforehand, so that a corpus need not be stored twice."""
        return "text_column" in self.columns(split) and self._shares_rows

    @override
    def _encoding_key(self, split: Split) -> Any:
        return super()._encoding_key(split), self._context, self._shares_rows, [self._tuned_with] * (split == "predict")

    @override
    def divide(self, samples: Any) -> tuple[Any, Any]:
        """Hold out whole conversations, since a piece of one has the earlier answers as its context."""
        if self._packs_at_once("train"):
            return super().divide(samples)
        records = column(samples, "record")
        distinct = np.unique(records)
        is_held_out = np.isin(records, distinct[self.held_out(len(distinct))])
        return samples.select(np.flatnonzero(~is_held_out)), samples.select(np.flatnonzero(is_held_out))

    @override
    def arrange(self, samples: Any, split: Split) -> Any:
        if "record" not in samples.column_names:
            return samples
        longest = -(-int(column(samples, "length").max()) // _LENGTH_STEP) * _LENGTH_STEP
        length = self.max_length or min(max(longest, _USUAL_LENGTH * self._shares_rows), self._context)
        if length != self.max_length and length > _USUAL_LENGTH:
            rank_zero_info(
                f"Rows of {split} data hold {length:,} tokens, for the longest conversation. If memory runs out, lower"
                " `--data.batch_size`, or cut conversations with `--data.max_length`."
            )
        names = ["input_ids", "labels", "record"]
        batches = samples.select_columns(names).iter(100)
        pieces = (Piece(*piece) for some in batches for piece in zip(*map(some.get, names), strict=True))
        selection = zlib.crc32(column(samples, "record").tobytes())
        key = [samples.cache_files[0], selection, length]
        return cached_samples(key, lambda _: fill_rows(pieces, length, alone=not self._shares_rows))[0]

    @property
    def trains_on_conversations(self) -> bool:
        return "text_column" not in self.columns("train")

    @property
    def has_chat_prompts(self) -> bool:
        """Whether `predict` sends any prompt through the chat template."""
        return bool(column(self.samples("predict"), "is_chat").any())

    def end_tokens(self, split: Split, generation_config: Any) -> list[int]:
        """Give the tokens at which generation ends: the model's own, and those that close this data's texts."""
        tokenizer, own = self.tokenizer, generation_config.eos_token_id
        configured = [own] if isinstance(own, int) else list(own or ())
        if split == "predict" and not self.has_chat_prompts:
            return configured
        if tokenizer.eos_token_id not in configured:  # they may be ordinary text to another model's tokenizer
            special = {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}
            configured = [token for token in configured if token in special]
        is_chat = tokenizer.chat_template and "text_column" not in self.columns(split)
        return list(
            dict.fromkeys([*configured, *(self.template(split).end_tokens if is_chat else [end_token(tokenizer)])])
        )

    @property
    def prompt_lengths(self) -> np.ndarray:
        return np.asarray(column(self.samples("predict"), "length"))

    @override
    def setup(self, stage: str) -> None:
        super().setup(stage)
        check_job(self.module, self, stage)
        if stage == "fit":
            self._record_tuning()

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


def _stored(piece: Piece) -> Sample:
    arrays = {name: np.array(getattr(piece, name), np.int32) for name in ("input_ids", "labels")}
    return {**arrays, "record": piece.record, "length": len(piece.input_ids)}


def _collate(rows: list[Sample]) -> dict[str, Any]:
    batch = {name: torch.tensor([row[name] for row in rows]) for name in ("input_ids", "labels", "position_ids")}
    return {**batch, "tokens": [row["tokens"] for row in rows]}
