from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from typing_extensions import override

from ..common.data import examples
from ..common.data.cache import Sample, chunks, column
from ..common.data.formats import Columns
from ..common.data.module import Split, TextDataModule
from ..common.data.records import Record
from ..common.data.sources import Source
from ..common.errors import RecipeError
from .checks import check_job
from .packing import pack

_TEXTS_AT_ONCE = 128
_EXAMPLE_PROMPTS = (
    "DeepSpeed is a machine learning framework",
    "In Python, a generator is",
    "The three primary colours are",
)


class LLMDataModule(TextDataModule):
    """Documents packed into rows for training, and prompts to continue.

    Args:
        text_column: The column of documents.
        max_length: The tokens in a packed row. Only longer documents are cut, and none of their text is lost.
        prompt: One prompt, in place of a file.
        prompt_column: The column of prompts.
        max_input_tokens: Keep only so many tokens of each prompt, from its start.
        chat_template: Send each prompt as a user's message in the tokenizer's chat template.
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
        self.max_input_tokens, self.chat_template = max_input_tokens, chat_template

    @override
    def columns(self, split: Split) -> Columns:
        return {"prompt_column": self.prompt_column} if split == "predict" else {"text_column": self.text_column}

    @override
    def example(self, split: Split) -> Iterable[Record]:
        return ((text,) for text in (_EXAMPLE_PROMPTS if split == "predict" else examples.paragraphs()))

    @override
    def source(self, split: Split) -> Source | None:
        if split == "predict" and (prompt := self.prompt) is not None:
            return Source("The prompt", prompt, lambda _: [(prompt,)])
        return super().source(split)

    @override
    def encode(self, records: Iterable[Record], split: Split, notes: Counter[str]) -> Iterator[Sample]:
        if split != "predict":
            yield from pack(self._documents(records, notes), self.max_length)
            return
        if self.chat_template and not self.tokenizer.chat_template:
            raise RecipeError("This tokenizer has no chat template. Leave `--data.chat_template` off.")
        for (text,) in records:
            tokens = self._prompt_tokens(text)
            if self.max_input_tokens and len(tokens) > self.max_input_tokens:
                notes[f"prompts truncated to {self.max_input_tokens} tokens"] += 1
                tokens = self._truncated(text, tokens, self.max_input_tokens)
            if not tokens:
                raise RecipeError(f"The tokenizer makes no token of the prompt {text[:40]!r}.")
            yield {"prompt": text, "input_ids": np.array(tokens, np.int32), "length": len(tokens)}

    def _documents(self, records: Iterable[Record], notes: Counter[str]) -> Iterator[list[int]]:
        if (end := self.tokenizer.eos_token_id) is None:
            raise RecipeError("The tokenizer has no end token to close documents with.")
        for chunk in chunks(records, _TEXTS_AT_ONCE):
            for tokens in self.tokenizer([text for (text,) in chunk], verbose=False).input_ids:
                notes.update({"documents": 1, "tokens": len(tokens)})
                yield tokens if tokens[-1:] == [end] else [*tokens, end]

    def _prompt_tokens(self, text: str) -> list[int]:
        if self.chat_template:
            message = {"role": "user", "content": text}
            text = self.tokenizer.apply_chat_template([message], add_generation_prompt=True, tokenize=False)
        return list(self.tokenizer.encode(text, add_special_tokens=not self.chat_template, verbose=False))

    def _truncated(self, text: str, tokens: list[int], limit: int) -> list[int]:
        if not self.chat_template:
            return tokens[:limit]
        # The message is cut, and the template around it stays whole.
        message = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        while (excess := len(tokens) - limit) > 0:
            if not (message := message[:-excess]):
                raise RecipeError(
                    f"The chat template leaves no room in {limit} tokens. Raise `--data.max_input_tokens`."
                )
            tokens = self._prompt_tokens(self.tokenizer.decode(message))
        return tokens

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


def _collate(rows: list[Sample]) -> dict[str, Any]:
    batch = {name: torch.tensor([row[name] for row in rows]) for name in ("input_ids", "labels", "position_ids")}
    return {**batch, "tokens": [row["tokens"] for row in rows]}
