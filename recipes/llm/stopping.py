"""Texts that end a continuation. They are looked for on the host, whenever it asks which rows have ended."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

_NEW_TOKENS = 16  # more than come between two looks


class StopStrings:
    def __init__(self, tokenizer: Any, texts: Sequence[str]) -> None:
        self._tokenizer, self._texts = tokenizer, texts
        self._tail = _NEW_TOKENS + max(len(text.encode()) for text in texts)  # a token has at least one byte
        self._names_special_token = any(token in text for token in tokenizer.all_special_tokens for text in texts)

    def __call__(self, tokens: list[int]) -> int | None:
        """The number of tokens up to the one that completes such a text, if there is one."""
        if not self._has_one(tokens[-self._tail :]):
            return None
        count = bisect_left(range(len(tokens) + 1), True, key=lambda count: self._has_one(tokens[:count]))
        return count if count <= len(tokens) else None

    def _has_one(self, tokens: list[int]) -> bool:
        written = self._tokenizer.decode(tokens, skip_special_tokens=not self._names_special_token)
        return any(text in written for text in self._texts)


def before_first(text: str, stops: Sequence[str]) -> str:
    return text[: min((text.index(stop) for stop in stops if stop in text), default=None)]
