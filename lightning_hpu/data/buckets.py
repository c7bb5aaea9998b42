from bisect import bisect_left
from collections import deque
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor


class LengthBuckets:
    """The few lengths that sequences are padded to."""

    def __init__(self, sizes: Iterable[int]) -> None:
        self.sizes = tuple(sorted({int(size) for size in sizes}))
        if not self.sizes or self.sizes[0] < 1:
            raise ValueError(f"Bucket sizes must be one or more positive lengths, but got {self.sizes}.")

    @classmethod
    def from_lengths(cls, lengths: Sequence[int], count: int, multiple_of: int = 8) -> "LengthBuckets":
        """The `count` sizes, at most, that waste the least padding on these lengths."""
        if count < 1 or not len(lengths):
            raise ValueError("Buckets need at least one length and a count of at least 1.")
        units = torch.as_tensor(lengths).add(multiple_of - 1).div(multiple_of, rounding_mode="floor").clamp(min=1)
        distinct, counts = units.unique(return_counts=True)
        sizes, before = (distinct * multiple_of).tolist(), [0, *counts.cumsum(0).tolist()]

        return cls(_least_padding(sizes, before, count))

    def fit(self, length: int) -> int:
        """The smallest size that holds `length`."""
        if length > self.sizes[-1]:
            raise ValueError(f"A length of {length} exceeds the largest bucket, {self.sizes[-1]}. Truncate or add one.")
        return self.sizes[bisect_left(self.sizes, length)]

    def pad(self, sequences: Sequence[Sequence[int] | Tensor], value: float = 0, *, left: bool = False) -> Tensor:
        """Stack the sequences, padded with `value` to the bucket of the longest."""
        rows = [torch.as_tensor(sequence) for sequence in sequences]
        longest = max(rows, key=len)
        size = self.fit(len(longest))
        padded = longest.new_full((len(rows), size, *longest.shape[1:]), value)
        for target, row in zip(padded, rows, strict=True):
            start = size - len(row) if left else 0
            target[start : start + len(row)] = row
        return padded

    def __repr__(self) -> str:
        return f"LengthBuckets({list(self.sizes)})"


def _least_padding(sizes: list[int], before: list[int], count: int) -> list[int]:
    """Choose among the ascending `sizes`. `before[i]` is the number of sequences that are shorter than `sizes[i]`."""
    if count >= len(sizes):
        return sizes
    totals = [0, *(size * within for size, within in zip(sizes, before[1:], strict=True))]
    starts = []
    for _ in range(count - 1):
        totals, start_of_last = _with_one_more_bucket(sizes, before, totals)
        starts.append(start_of_last)
    ends = [len(sizes)]
    for start_of_last in reversed(starts):
        ends.append(start_of_last[ends[-1]])
    return [sizes[end - 1] for end in ends if end]


def _with_one_more_bucket(sizes: list[int], before: list[int], totals: list[int]) -> tuple[list[int], list[int]]:
    """`totals[end]` is the least padded total of the first `end` sizes. Also gives where each last bucket starts.

    Each start's cost is a line in the bucket's size, so only the starts on the lower hull of those lines matter.
    """

    def cost(start: int, size: int) -> int:
        return totals[start] - before[start] * size

    def is_hidden(left: int, middle: int, right: int) -> bool:
        rise, run = totals[middle] - totals[left], before[middle] - before[left]
        return (totals[right] - totals[left]) * run <= rise * (before[right] - before[left])

    hull: deque[int] = deque()
    better, starts = [0], [0]
    for last, size in enumerate(sizes):
        while len(hull) > 1 and is_hidden(hull[-2], hull[-1], last):
            hull.pop()
        hull.append(last)
        while len(hull) > 1 and cost(hull[1], size) < cost(hull[0], size):
            hull.popleft()
        better.append(cost(hull[0], size) + before[last + 1] * size)
        starts.append(hull[0])
    return better, starts
