from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import cache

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

        @cache
        def best(end: int, buckets: int) -> tuple[int, tuple[int, ...]]:
            """The padded total and the sizes for the `end` shortest distinct lengths."""
            if not end:
                return 0, ()
            options = []
            for start in range(end if buckets > 1 else 1):
                total, chosen = best(start, buckets - 1)
                options.append((total + sizes[end - 1] * (before[end] - before[start]), (*chosen, sizes[end - 1])))
            return min(options)

        return cls(best(len(sizes), count)[1])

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
