"""Documents packed into rows of one length."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ..common.data.cache import Sample, chunks
from ..common.tensors import IGNORED

_PIECES_AT_ONCE = 1000
_Piece = tuple[Sequence[int], Sequence[int]]  # tokens, and the token after each


def pack(documents: Iterable[Sequence[int]], length: int) -> Iterator[Sample]:
    """Rows in which each token but a document's first is a label once. Only a document longer than a row is cut."""
    return _fill_rows(_pieces(documents, length), length)


def pack_labelled(pairs: Iterable[_Piece], length: int, *, alone: bool) -> Iterator[Sample]:
    """Of tokens and their own labels, none of them longer than a row. `alone` gives each a row of its own."""
    pieces = ((tokens, [*labels[1:], IGNORED]) for tokens, labels in pairs)
    return (_row([piece], length) for piece in pieces) if alone else _fill_rows(pieces, length)


def _fill_rows(all_pieces: Iterable[_Piece], length: int) -> Iterator[Sample]:
    for pieces in chunks(all_pieces, _PIECES_AT_ONCE):
        rows: list[list[_Piece]] = [[] for _ in pieces]
        room = np.full(len(pieces), length)
        for piece in sorted(pieces, key=lambda piece: -len(piece[0])):
            first_with_room = np.argmax(room >= len(piece[0]))
            rows[first_with_room].append(piece)
            room[first_with_room] -= len(piece[0])
        yield from (_row(row, length) for row in rows if row)


def _pieces(documents: Iterable[Sequence[int]], length: int) -> Iterator[_Piece]:
    for tokens in documents:
        labels = [*tokens[1:], IGNORED]
        for start in range(0, len(tokens) - 1, length):
            yield tokens[start : start + length], labels[start : start + length]


def _row(pieces: list[_Piece], length: int) -> Sample:
    tokens, labels, positions = (np.full(length, filler, np.int32) for filler in (0, IGNORED, 0))
    end = 0
    for piece_tokens, piece_labels in pieces:
        start, end = end, end + len(piece_tokens)
        tokens[start:end], labels[start:end], positions[start:end] = piece_tokens, piece_labels, range(end - start)
    return {"input_ids": tokens, "labels": labels, "position_ids": positions, "tokens": int((labels != IGNORED).sum())}
