"""Decides which tensors go into one launch."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import TypeVar

from torch import Tensor

_Item = TypeVar("_Item")

# A list within both limits is quick to trace and needs little memory, so it stays whole.
_MOST_TENSORS, _MOST_BYTES = 32, 4 << 20


class Cohorts:
    """Groups the parameters that have had gradients in the same steps.

    A model that skips layers at random has too many sets of gradients to compile each, but it has few cohorts.
    """

    def __init__(self) -> None:
        self._labels: dict[int, object] = {}

    def split(self, parameters: Iterable[Tensor]) -> list[list[Tensor]]:
        """Split those that have a gradient in this step."""
        cohorts = defaultdict(list)
        for parameter in parameters:
            cohorts[self._labels.get(id(parameter))].append(parameter)
        for members in cohorts.values():  # those without a gradient keep the old label
            self._labels.update(dict.fromkeys(map(id, members), object()))
        return list(cohorts.values())


def shares(items: Sequence[_Item], kinds: Sequence[Hashable], nbytes: int, most: int) -> list[list[_Item]]:
    """Deal the items into at most `most` shares of the same kinds in the same order, and one share of the rest.

    Equal shares need one trace between them. And a graph may hold all its results before it stores any, so a share's
    size bounds the memory that it takes.
    """
    if len(items) <= _MOST_TENSORS and nbytes <= _MOST_BYTES:
        return [list(items)]
    by_kind = defaultdict(list)
    for item, kind in zip(items, kinds, strict=True):
        by_kind[kind].append(item)
    count = min(range(1, most + 1), key=lambda n: sum(sum(divmod(len(same), n)) for same in by_kind.values()))
    dealt: list[list[_Item]] = [[] for _ in range(count + 1)]
    for same in by_kind.values():
        each = len(same) // count
        for index in range(count):
            dealt[index] += same[index * each : (index + 1) * each]
        dealt[count] += same[count * each :]
    return [share for share in dealt if share]
