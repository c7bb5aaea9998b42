"""Tokenizing in bounded memory. A tokenizer needs some hundred bytes for each character that it is given at once."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

_Item = TypeVar("_Item")
_CHARACTERS_AT_ONCE = 1 << 16
_UP_TO_LAST_WORD = re.compile(r".*\S(?= \S)", re.DOTALL)
_ANCHOR = "a"


def in_batches(items: Iterable[_Item], size: Callable[[Any], int] = len) -> Iterator[list[_Item]]:
    batch, characters = [], 0
    for item in items:
        batch.append(item)
        characters += size(item)
        if characters > _CHARACTERS_AT_ONCE:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def encode(
    tokenizer: Any, texts: Iterable[str], *, special: bool = True, limit: int | None = None
) -> Iterator[list[int]]:
    """Each text's tokens. With a `limit`, a long text is read only until it has more than that many."""
    for batch in in_batches(texts):
        short = [text if len(text) <= _CHARACTERS_AT_ONCE else "" for text in batch]
        rows = tokenizer(short, add_special_tokens=special, return_attention_mask=False, verbose=False).input_ids
        for text, row in zip(batch, rows, strict=True):
            yield row if len(text) <= _CHARACTERS_AT_ONCE else _encode_long(tokenizer, text, special, limit)


def _encode_long(tokenizer: Any, text: str, special: bool, limit: int | None) -> list[int]:
    """It is cut between words. A word before each later piece keeps it from being tokenized as a text's start."""
    anchor = tokenizer.encode(_ANCHOR, add_special_tokens=False)
    tokens: list[int] = []
    start = 0
    while start < len(text) and len(tokens) <= (limit or len(tokens)):
        end = start + _CHARACTERS_AT_ONCE
        if end < len(text) and (words := _UP_TO_LAST_WORD.match(text, start, end)):
            end = words.end()
        is_anchored = start > 0 and text[start] == " "
        piece = tokenizer.encode(_ANCHOR * is_anchored + text[start:end], add_special_tokens=False, verbose=False)
        tokens += piece[len(anchor) * is_anchored :]
        start = end
    around = tokenizer(_ANCHOR, add_special_tokens=special, return_special_tokens_mask=True)
    before = around.special_tokens_mask.index(0)
    return [*around.input_ids[:before], *tokens, *around.input_ids[before + len(anchor) :]]
