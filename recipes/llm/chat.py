"""Conversations to tokens and labels, by the tokenizer's chat template."""

import json
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from jinja2 import TemplateError

from ..common.data.cache import Sample
from ..common.data.conversations import Message
from ..common.data.tokens import encode
from ..common.errors import RecipeError
from ..common.tensors import IGNORED

_MARKER = "\ue000"  # a character for private use
_LONGEST_TOKEN = 128  # characters; it bounds what is tokenized of a conversation that will be cut


class ChatEncoder:
    """A row has `messages_column`, or `prompt_column` and perhaps `completion_column`. Each is text or messages."""

    def __init__(self, tokenizer: Any, system_prompt: str | None, notes: Counter[str]) -> None:
        self._tokenizer, self._system_prompt, self._notes = tokenizer, system_prompt, notes

    def examples(self, rows: Iterable[dict[str, Any]], limit: int) -> Iterator[tuple[list[int], list[int]]]:
        """Tokens and labels to train on."""
        for row in rows:
            if self._is_plain_pair(row):
                tokens, labels = self._joined(row["prompt_column"], row["completion_column"], limit)
            else:
                context, trained = self._split(row)
                tokens, labels = tokens_and_labels(self._tokenizer, context + trained, limit, len(context))
            if all(label == IGNORED for label in labels[1:limit]):
                self._notes[f"conversations skipped, with no answer within {limit} tokens"] += 1
                continue
            is_cut = any(label != IGNORED for label in labels[limit:])
            self._notes.update({"conversations": 1, f"conversations truncated to {limit} tokens": is_cut})
            yield tokens[:limit], labels[:limit]
        if not self._notes["conversations"]:
            raise RecipeError(f"No conversation has an assistant's turn within {limit} tokens, `--data.max_length`.")

    def prompt(self, row: dict[str, Any], as_message: bool, limit: int | None) -> Sample:
        """A last turn of the assistant's is the reference, and no part of the prompt."""
        given = {"messages": row["messages_column"]} if "messages_column" in row else {"prompt": row["prompt_column"]}
        is_text = isinstance(row.get("prompt_column"), str) and (len(row) == 1 or self._is_plain_pair(row))
        messages = [message for part in self._split(row) for message in part]
        if len(messages) > 1 and messages[-1]["role"] == "assistant":
            given["reference"] = messages.pop()["content"]

        def encode_with(text: str) -> list[int]:
            if is_text and not as_message:
                return with_one_start(self._tokenizer, next(encode(self._tokenizer, [text], limit=limit)))
            rendered = render(self._tokenizer, [*messages[:-1], {**messages[-1], "content": text}], to_be_answered=True)
            return next(encode(self._tokenizer, [rendered], special=False))

        text = messages[-1]["content"]
        tokens = encode_with(text[: limit and limit * _LONGEST_TOKEN])
        if limit and len(tokens) > limit:
            self._notes[f"prompts truncated to {limit} tokens"] += 1
            tokens = tokens[:limit] if is_text and not as_message else self._shortened(text, encode_with, limit)
        if not tokens:
            raise RecipeError(f"The tokenizer makes no token of the prompt {text[:40]!r}.")
        return {
            "prompt": text,
            "given": json.dumps(given),
            "input_ids": np.array(tokens, np.int32),
            "length": len(tokens),
        }

    def _shortened(self, text: str, encode_with: Callable[[str], list[int]], limit: int) -> list[int]:
        """The last message is cut, and the template around it stays whole."""
        message = next(encode(self._tokenizer, [text], special=False, limit=limit))[:limit]
        while (excess := len(tokens := encode_with(self._tokenizer.decode(message))) - limit) > 0:
            if not (message := message[:-excess]):
                raise RecipeError(
                    f"The chat template leaves no room in {limit} tokens. Raise `--data.max_input_tokens`."
                )
        return tokens

    def _split(self, row: dict[str, Any]) -> tuple[list[Message], list[Message]]:
        """The messages that are only context, and those whose answers are trained on."""
        if isinstance(row.get("messages_column"), str):
            raise RecipeError(f"{row['messages_column'][:60]!r} is no list of messages with a `role` and a `content`.")
        context = _as_messages(row.get("prompt_column"), "user")
        trained = _as_messages(row.get("messages_column") or row.get("completion_column"), "assistant")
        if self._system_prompt is not None and (context + trained)[0]["role"] != "system":
            context = [{"role": "system", "content": self._system_prompt}, *context]
        return context, trained

    def _is_plain_pair(self, row: dict[str, Any]) -> bool:
        are_texts = len(row) == 2 and all(isinstance(cell, str) for cell in row.values())
        return are_texts and not self._tokenizer.chat_template and self._system_prompt is None

    def _joined(self, prompt: str, completion: str, limit: int) -> tuple[list[int], list[int]]:
        """The prompt has the tokens that it has in `predict`."""
        self._notes["prompts joined to their completions, since the tokenizer has no chat template"] += 1
        start = with_one_start(self._tokenizer, next(encode(self._tokenizer, [prompt], limit=limit)))
        answer = [
            *next(encode(self._tokenizer, [completion], special=False, limit=limit)),
            self._tokenizer.eos_token_id,
        ]
        return start + answer, [IGNORED] * len(start) + answer


def with_one_start(tokenizer: Any, tokens: list[int]) -> list[int]:
    """A text may spell out the start token that the tokenizer adds."""
    return tokens[1:] if tokens[:2] == [tokenizer.bos_token_id] * 2 else tokens


def _as_messages(cell: Any, role: str) -> list[Message]:
    return [{"role": role, "content": cell}] if cell and isinstance(cell, str) else list(cell or [])


def render(tokenizer: Any, messages: list[Message], *, to_be_answered: bool = False) -> str:
    if not tokenizer.chat_template:
        raise RecipeError(
            "This tokenizer has no chat template. Use an instruction-tuned model, or name its tokenizer with"
            " `--data.tokenizer_name_or_path`."
        )
    try:
        return str(tokenizer.apply_chat_template(messages, add_generation_prompt=to_be_answered, tokenize=False))
    except (TemplateError, TypeError) as error:
        start = messages[0]["content"][:40]
        raise RecipeError(f"The chat template refuses the conversation that starts with {start!r}: {error}") from None


def tokens_and_labels(
    tokenizer: Any, messages: list[Message], limit: int, first_trained: int = 0
) -> tuple[list[int], list[int]]:
    """A token is its own label within an assistant's turn and at its end. It gives more than `limit` if there are."""
    text = render(tokenizer, messages)
    turns = [at for at, message in enumerate(messages) if message["role"] == "assistant" and at >= first_trained]
    encoded = tokenizer(
        text[: limit * _LONGEST_TOKEN], add_special_tokens=False, return_offsets_mapping=True, verbose=False
    )
    tokens, labels = list(encoded.input_ids), [IGNORED] * len(encoded.input_ids)
    starts, ends = zip(*encoded.offset_mapping, strict=True)
    added = tokenizer.added_tokens_decoder
    for turn in turns:
        start, end = _span(tokenizer, messages, turn, text)
        first, after = bisect_right(ends, start), bisect_left(starts, end)
        if first > limit:
            break
        closing = after
        while (
            closing < len(tokens) and tokens[closing] not in added and not text[starts[closing] : ends[closing]].strip()
        ):
            closing += 1
        if closing == len(tokens) and tokenizer.eos_token_id is not None:  # the template ends it with nothing
            tokens.append(tokenizer.eos_token_id)
            labels.append(IGNORED)
        is_closed = closing < len(tokens) and tokens[closing] in added
        last = closing + 1 if is_closed else max(closing, after + 1)
        labels[first:last] = tokens[first:last]
    return tokens, labels


def _span(tokenizer: Any, messages: list[Message], turn: int, text: str) -> tuple[int, int]:
    """Where the text differs from that of the same conversation with a marker as this turn."""
    marked = render(tokenizer, [*messages[:turn], {"role": "assistant", "content": _MARKER}, *messages[turn + 1 :]])
    start = _shared_start(text, marked)
    return start, len(text) - _shared_start(text[start:][::-1], marked[start:][::-1])


def _shared_start(first: str, second: str) -> int:
    return bisect_left(range(1, len(first) + 1), True, key=lambda length: first[:length] != second[:length])
