"""Documents and conversations packed into rows of one length."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..common.data.cache import Sample, chunks
from ..common.tensors import IGNORED

_PIECES_AT_ONCE = 1000


class Piece(NamedTuple):
    """A sequence that sees nothing outside itself."""

    input_ids: Sequence[int]
    labels: Sequence[int]
    """The token after each, where that is learnt."""
    record: int
    """The position in the input of the document or conversation that it comes from."""


def cut(documents: Iterable[Sequence[int]], length: int) -> Iterator[Piece]:
    """Give pieces in which each token but a document's first is a label once. Only a longer document is cut."""
    for record, tokens in enumerate(documents):
        labels = [*tokens[1:], IGNORED]
        for start in range(0, len(tokens) - 1, length):
            yield Piece(tokens[start : start + length], labels[start : start + length], record)


def pack(documents: Iterable[Sequence[int]], length: int) -> Iterator[Sample]:
    """Fill rows with documents."""
    return fill_rows(cut(documents, length), length)


def fill_rows(all_pieces: Iterable[Piece], length: int, *, alone: bool = False) -> Iterator[Sample]:
    """Fill rows with pieces, none of them longer than a row. `alone` gives each a row of its own."""
    for pieces in chunks(all_pieces, 1 if alone else _PIECES_AT_ONCE):
        rows: list[list[Piece]] = [[] for _ in pieces]
        room = np.full(len(pieces), length)
        for piece in sorted(pieces, key=lambda piece: -len(piece.input_ids)):
            first_with_room = np.argmax(room >= len(piece.input_ids))
            rows[first_with_room].append(piece)
            room[first_with_room] -= len(piece.input_ids)
        yield from (_row(row, length) for row in rows if row)


def _row(pieces: list[Piece], length: int) -> Sample:
    tokens, labels, positions = (np.full(length, filler, np.int32) for filler in (0, IGNORED, 0))
    ends = np.cumsum([len(piece.input_ids) for piece in pieces])
    for piece, end in zip(pieces, ends, strict=True):
        start = end - len(piece.input_ids)
        tokens[start:end], labels[start:end], positions[start:end] = piece.input_ids, piece.labels, range(end - start)
    return {
        "input_ids": tokens,
        "labels": labels,
        "position_ids": positions,
        "tokens": int((labels != IGNORED).sum()),
        "records": [piece.record for piece in pieces],
        "ends": ends,
    }
