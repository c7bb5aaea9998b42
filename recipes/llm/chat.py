"""Conversations to the tokens that `fit` learns and that `predict` continues."""

import json
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ..common.data.cache import Sample
from ..common.data.conversations import Message
from ..common.data.tokens import encode
from ..common.errors import RecipeError
from ..common.tensors import IGNORED
from .fields import FieldCheck
from .layouts import Conversation
from .packing import Piece
from .template import ChatTemplate, RefusedError, shared_start

THINKING_ANSWERS = "answers learnt with the template's `enable_thinking` on"
_LONGEST_TOKEN = 128  # characters; it bounds what is tokenized of a conversation that will be cut
_Turn = tuple[list[int], list[int]]  # the tokens of a prompt, and of its answer


class ChatEncoder:
    """Gives an answer the same prompt in training as in `predict`. What is cut or left out is counted in `notes`."""

    def __init__(self, tokenizer: Any, template: ChatTemplate, notes: Counter[str]) -> None:
        self._tokenizer, self._template, self._notes = tokenizer, template, notes
        self._fields, self._encode = FieldCheck(template, notes), _GrowingText(tokenizer)

    def pieces(self, conversations: Iterable[Conversation], limit: int) -> Iterator[Piece]:
        """Give the sequences to train on, of at most `limit` tokens.

        Answers share one as long as the later prompt begins with the earlier turn. So a template that rewrites
        earlier turns gets one for each answer.
        """
        for record, conversation in enumerate(conversations):
            with _naming(record, conversation):
                turns = self._joined(conversation, limit) if self._is_plain(conversation) else None
                pieces = list(self._merged(turns or self._turns(conversation, limit), record, limit))
            self._notes["conversations" if pieces else "conversations skipped, with no answer to learn"] += 1
            yield from pieces
        if not self._notes["conversations"]:
            raise RecipeError(
                f"No conversation has an answer to learn within {limit:,} tokens, which is `--data.max_length` or the"
                " model's context. An answer is an assistant's turn that follows another and has no `weight` of 0."
            )

    def _merged(self, turns: Iterable[_Turn], record: int, limit: int) -> Iterator[Piece]:
        inputs: list[int] = []
        labels: list[int] = []
        for prompt, answer in turns:
            if len(prompt) > limit:
                self._notes[f"answers skipped, which start beyond {limit} tokens"] += 1
                continue
            tokens = [*prompt, *answer][: limit + 1]
            is_cut = len(tokens) < len(prompt) + len(answer)
            self._notes.update({"answers": 1, f"answers truncated at {limit} tokens": is_cut})
            # An answer's last token is only a label, so the later prompt may close that turn with another.
            if len(prompt) <= len(inputs) or prompt[: len(inputs)] != inputs:
                yield Piece(inputs, labels, record)
                labels = []
            inputs, labels = (
                tokens[:-1],
                [*labels, *[IGNORED] * (len(prompt) - 1 - len(labels)), *tokens[len(prompt) or 1 :]],
            )
        if inputs:
            yield Piece(inputs, labels, record)

    def _turns(self, conversation: Conversation, limit: int) -> Iterator[_Turn]:
        messages, options, prompt = conversation.messages, conversation.options, [0]
        for at in range(conversation.first_learnt, len(messages)):
            if messages[at]["role"] != "assistant":
                continue
            if messages[at].get("weight") == 0:
                self._notes["answers of weight 0 kept as context"] += 1
            elif len(prompt) > 2 * limit:  # no template shortens that much, so the rest need not be rendered
                yield prompt, []
            else:
                self._fields.of_prompt(messages[:at], options)
                self._fields.of_answer(messages[: at + 1], options)
                prompt, answer = self._turn(messages[: at + 1], options, limit)
                yield prompt, answer

    def _turn(self, messages: list[Message], options: dict[str, Any], limit: int) -> _Turn:
        asked, written, needs_thinking = self._template.turn(messages, options)
        self._notes[THINKING_ANSWERS] += needs_thinking
        ends, most = self._template.end_tokens, limit * _LONGEST_TOKEN
        is_closed = self._template.last_token(written[-_LONGEST_TOKEN:]) in ends
        written = written.rstrip() if is_closed else written
        prompt, whole = self._encode(asked[:most]), self._encode((asked + written)[:most])
        # Tokenized together, the answer's start may merge with the prompt's end, which `predict` has already fixed.
        is_apart = whole[: len(prompt)] == prompt
        answer = whole[len(prompt) :] if is_apart else self._tokens(written, limit, special=False)
        return prompt, answer if is_closed else [*answer, end_token(self._tokenizer)]

    def _is_plain(self, conversation: Conversation) -> bool:
        return conversation.is_text and not self._tokenizer.chat_template

    def _joined(self, conversation: Conversation, limit: int) -> list[_Turn]:
        self._notes["prompts joined to their completions, since the tokenizer has no chat template"] += 1
        prompt, completion = (message["content"] for message in conversation.messages)
        answer = [*self._tokens(completion, limit, special=False), end_token(self._tokenizer)]
        return [(with_one_start(self._tokenizer, self._tokens(prompt, limit)), answer)]

    def _tokens(self, text: str, limit: int | None, *, special: bool = True) -> list[int]:
        return next(encode(self._tokenizer, [text], special=special, limit=limit))

    def prompt(self, record: int, conversation: Conversation, as_text: bool, limit: int | None) -> Sample:
        """Give a row for `predict`. A last turn of the assistant's is the reference, and no part of the prompt.

        With `as_text`, a prompt that is only text is continued as it is.
        """
        messages, options, given = conversation.messages, conversation.options, dict(conversation.given)
        as_text = as_text and conversation.is_text
        with _naming(record, conversation):
            if len(messages) > 1 and messages[-1]["role"] == "assistant":
                given["reference"], messages = self._reference(messages, options), messages[:-1]
            if not as_text:
                self._fields.of_prompt(messages, options)

            def encode_with(text: str) -> list[int]:
                if as_text:
                    return with_one_start(self._tokenizer, self._tokens(text, limit))
                asked = [*messages[:-1], {**messages[-1], "content": text}]
                return self._tokens(self._template.render(asked, options, to_be_answered=True), None, special=False)

            text = messages[-1]["content"]
            tokens = encode_with(text[: limit and limit * _LONGEST_TOKEN])
            if limit and len(tokens) > limit:
                self._notes[f"prompts truncated to {limit} tokens"] += 1
                tokens = tokens[:limit] if as_text else self._shortened(text, encode_with, limit)
        if not tokens:
            raise RecipeError(f"The tokenizer makes no token of the prompt {text[:40]!r}.")
        return {
            "prompt": text,
            "given": json.dumps(given),
            "input_ids": np.array(tokens, np.int32),
            "length": len(tokens),
            "is_chat": not as_text,
        }

    def _reference(self, messages: list[Message], options: dict[str, Any]) -> str:
        """Give the last message's content, or its tool calls as a model that knows them would write them."""
        if "tool_calls" not in messages[-1]:
            return str(messages[-1]["content"])
        answer = self._tokens(self._template.turn(messages, options)[1].rstrip(), None, special=False)
        written = answer[:-1] if answer and answer[-1] in self._template.end_tokens else answer
        return str(self._tokenizer.decode(written, skip_special_tokens=True))

    def _shortened(self, text: str, encode_with: Callable[[str], list[int]], limit: int) -> list[int]:
        """The last message is cut, and the template around it stays whole."""
        message = self._tokens(text, limit, special=False)[:limit]
        while (excess := len(tokens := encode_with(self._tokenizer.decode(message))) - limit) > 0:
            if not (message := message[:-excess]):
                raise RecipeError(
                    f"The chat template leaves no room in {limit} tokens. Raise `--data.max_input_tokens`."
                )
        return tokens


class _GrowingText:
    """Tokenizes a text from the last added token that it shares with the one before, where a tokenizer starts anew."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._text = tokenizer, ""
        self._added = {token for text, token in tokenizer.get_added_vocab().items() if text.strip()}
        self._added -= {tokenizer.unk_token_id}
        self._tokens: list[int] = []
        self._marks: list[tuple[int, int, int]] = []  # each added token's end and start in the text, and its index

    def __call__(self, text: str) -> list[int]:
        kept = bisect_left(self._marks, (shared_start(self._text, text),))
        _, start, index = self._marks[kept - 1] if kept else (0, 0, 0)
        new = self._tokenizer(text[start:], add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        spans = enumerate(zip(new.input_ids, new.offset_mapping, strict=True), index)
        marks = [(start + end, start + first, at) for at, (token, (first, end)) in spans if token in self._added]
        self._text, self._tokens = text, self._tokens[:index] + new.input_ids
        self._marks = self._marks[: max(kept - 1, 0)] + marks
        return self._tokens


@contextmanager
def _naming(record: int, conversation: Conversation) -> Iterator[None]:
    try:
        yield
    except RefusedError as error:
        first = next((one for one in conversation.messages if one["role"] == "user"), conversation.messages[0])
        raise RecipeError(f"Conversation {record + 1}, {first['content'][:40]!r}: {str(error).rstrip('.')}.") from None


def end_token(tokenizer: Any) -> int:
    if tokenizer.eos_token_id is None:
        raise RecipeError("The tokenizer has no end token to close a text with.")
    return int(tokenizer.eos_token_id)


def with_one_start(tokenizer: Any, tokens: list[int]) -> list[int]:
    """A text may spell out the start token that the tokenizer adds."""
    return tokens[1:] if tokens[:2] == [tokenizer.bos_token_id] * 2 else tokens
