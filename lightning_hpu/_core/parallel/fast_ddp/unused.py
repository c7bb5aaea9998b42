"""Two ways to learn which of this rank's unused parameters other ranks have used. Only a rank that asks has to wait.

Every rank calls `report` before the last collective of each averaging, and may call `used_elsewhere` after it.
"""

import itertools
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist

from lightning_hpu._core.distributed.store import job_store
from lightning_hpu._core.parallel.fast_ddp.slices import Slices

_rounds = itertools.count()  # the ranks average in one order, so they count alike


class UsageFlags:
    """One flag per parameter travels behind the gradients."""

    def __init__(self, slices: Slices) -> None:
        self._slices = slices

    def report(self, unused: Sequence[int]) -> None:
        if unused:
            flags = torch.ones(len(self._slices.views)).index_fill_(0, torch.tensor(unused), 0)
            self._slices.flags.copy_(flags, non_blocking=True)
        else:
            self._slices.flags.fill_(1)

    def used_elsewhere(self, unused: Sequence[int]) -> set[int]:
        flags = self._slices.flags.tolist()
        return {index for index in unused if flags[index]}


class UsageInStore:
    """Lists each rank's unused parameters in the job's store, for a buffer without room for flags.

    When the last collective has ended every rank has begun it, so all lists are there.
    """

    def __init__(self, slices: Slices) -> None:
        self._slices = slices
        self._key = ""
        self._read_key: str | None = None

    @cached_property
    def _store(self) -> Any:
        return job_store("unused")

    def report(self, unused: Sequence[int]) -> None:
        self._key = str(next(_rounds))
        if unused:
            self._store.append(self._key, "".join(f"{index} " for index in unused))
            self._store.check([self._key])  # unlike `append`, this waits for the store's answer

    def used_elsewhere(self, unused: Sequence[int]) -> set[int]:
        self._slices.wait_on_host()
        if self._read_key is not None:  # the others have begun this round, so they are done with the last
            self._store.delete_key(self._read_key)
        self._read_key = self._key
        reports = Counter(map(int, self._store.get(self._key).split()))
        return {index for index in unused if reports[index] < dist.get_world_size()}
