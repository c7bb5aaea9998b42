"""Blocks of tokens of one length, and their masks."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..common.data.cache import Sample, chunks
from ..common.data.tokens import encode
from ..common.tensors import IGNORED

_SHUFFLED_TOGETHER = 10_000


def cut_blocks(texts: Iterable[str], tokenizer: Any, size: int) -> Iterator[Sample]:
    """Join the texts and cut them every `size` tokens. The last block is shorter, and nothing is dropped."""
    rest: list[int] = []
    separated = ("\n" + text if number else text for number, text in enumerate(texts))
    for tokens in encode(tokenizer, separated, special=False):
        rest += tokens
        if whole := len(rest) - len(rest) % size:
            blocks = np.array(rest[:whole], np.int32).reshape(-1, size)
            yield from ({"tokens": block, "length": size} for block in blocks)
            rest = rest[whole:]
    if rest:
        yield {"tokens": np.array(rest, np.int32), "length": len(rest)}


class Masker:
    """Hides a fixed share of a block: of those tokens 80% become the mask, 10% a random one, and 10% stay."""

    def __init__(self, tokenizer: Any, max_length: int, share: float) -> None:
        self._first, self._last = tokenizer.cls_token_id, tokenizer.sep_token_id
        self._mask, self._pad, self._vocabulary = tokenizer.mask_token_id, tokenizer.pad_token_id, len(tokenizer)
        self._max_length, self._share = max_length, share
        self.slots = int(self.count(max_length - 2))

    def count(self, length: Any) -> Any:
        """The masked positions in a block, or in each of an array of blocks."""
        return np.maximum(1, np.rint(length * self._share)).astype(np.int32)

    def __call__(self, tokens: Sequence[int], seed: Sequence[int]) -> dict[str, Tensor]:
        random, count = np.random.default_rng(seed), int(self.count(len(tokens)))
        ids = np.array([self._first, *tokens, self._last])
        positions = np.sort(random.choice(len(tokens), count, replace=False)) + 1
        labels, fate = ids[positions], random.random(count)
        replacements = np.where(fate < 0.9, random.integers(self._vocabulary, size=count), labels)
        ids[positions] = np.where(fate < 0.8, self._mask, replacements)
        return self.padded(ids, positions, labels)

    def padded(self, ids: Any, positions: Any, labels: Any) -> dict[str, Tensor]:
        return {
            "input_ids": _pad(ids, self._max_length, self._pad),
            "attention_mask": torch.arange(self._max_length) < len(ids),
            "masked_positions": _pad(positions, self.slots, 0),
            "labels": _pad(labels, self.slots, IGNORED),
        }


def _pad(values: Any, size: int, filling: int) -> Tensor:
    padded = np.full(size, filling, np.int64)
    padded[: len(values)] = values
    return torch.from_numpy(padded)


class MaskedBlocks:
    """A block's masks follow from the seed, the epoch and its place, so no batch size, worker or resume changes them.

    Without a seed they are the same in every epoch and every run, for evaluation.
    """

    def __init__(self, blocks: Any, masker: Masker, seed: int | None) -> None:
        self._blocks, self._masker, self._seed = blocks, masker, seed
        self._epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __len__(self) -> int:
        return len(self._blocks)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        seed = [index] if self._seed is None else [index, self._seed, self._epoch + 1]
        return self._masker(self._blocks[index]["tokens"], seed)


class BlockStream:
    """Blocks read anew in every epoch and shuffled among their neighbours, each with the seed of its masks."""

    def __init__(
        self, read: Callable[[Counter[str]], Iterable[Sample]], seed: int, announce: Callable[..., None]
    ) -> None:
        self.read, self._seed, self.announce = read, seed, announce
        self._epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __iter__(self) -> Iterator[tuple[Sequence[int], Sequence[int]]]:
        notes: Counter[str] = Counter()
        random = np.random.default_rng([self._seed, self._epoch])
        for pool in chunks(enumerate(self.read(notes)), _SHUFFLED_TOGETHER):
            notes["samples streamed"] += len(pool)
            for index, block in map(pool.__getitem__, random.permutation(len(pool))):
                yield block["tokens"], [index, self._seed, self._epoch + 1]
        self.announce(notes)
