"""Finds a recipe's columns among those of a file, and keeps track of the others."""

import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

from ..errors import RecipeError

Columns = Mapping[str, str]  # the option that names a column, and the name: {"text_column": "text"}

UNREAD = "not read: "  # starts each note that names a column or a field
_MOST_NAMED = 12


def note_unread(notes: Counter[str], what: str) -> None:
    """Have something named once, however many rows hold it."""
    if UNREAD + what not in notes and sum(note.startswith(UNREAD) for note in notes) < _MOST_NAMED:
        notes[UNREAD + what] = 1


class ColumnFinder:
    """Matches names whatever their case and spacing. Those in `optional` may be missing."""

    def __init__(self, columns: Columns, optional: Collection[str], notes: Counter[str]) -> None:
        self._columns, self._optional, self._notes = columns, optional, notes
        self.required = [name for name in columns.values() if name not in optional]
        self._last: tuple[Sequence[str] | None, list[int | None]] = None, []

    def __len__(self) -> int:
        return len(self._columns)

    def has_any(self, names: Iterable[str]) -> bool:
        return not set(map(_plain, names)).isdisjoint(map(_plain, self._columns.values()))

    def is_header(self, names: Sequence[str]) -> bool:
        return self.has_any(names) and set(map(_plain, self.required)) <= set(map(_plain, names))

    def places(self, names: Sequence[str], where: str = "the header") -> list[int | None]:
        """Give the index of each wanted column among `names`, or None for an optional one that is not there."""
        if names != self._last[0]:
            places = [self._place(names, option, wanted, where) for option, wanted in self._columns.items()]
            for name in (name for index, name in enumerate(names) if index not in places and name.strip()):
                note_unread(self._notes, f"the column {name[:40]!r}")
            self._last = names, places
        return self._last[1]

    def _place(self, names: Sequence[str], option: str, wanted: str, where: str) -> int | None:
        matches = [index for index, name in enumerate(names) if name == wanted]
        matches = matches or [index for index, name in enumerate(names) if _plain(name) == _plain(wanted)]
        if len(matches) > 1:
            raise RecipeError(f"{where} has {len(matches)} columns called {wanted!r}. Rename all but one.")
        if not matches and wanted not in self._optional:
            shown = [name[:40] for name in names[:_MOST_NAMED]]
            remedy = f"Choose one with `--data.{option.split()[0]}`"
            raise RecipeError(f"{where} has no column {wanted!r}, only {shown}. {remedy}.")
        return next(iter(matches), None)


def _plain(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())
