"""Lets the ranks talk through the job's key-value store, without their cards."""

import json
import os
from collections import Counter
from collections.abc import Callable, Mapping
from datetime import timedelta
from functools import cached_property
from typing import Any, ClassVar

import torch.distributed as dist

from lightning_hpu._core.distributed import interception

_PIECE_BYTES = 4 << 20  # the store drops a connection that sends a value of more than 8 MiB

_opened: Counter[str] = Counter()

listeners: list[Callable[[str], None]] = []
"""Each is told the topic of every exchange beforehand, and may raise."""


def job_store(topic: str) -> dist.Store:
    """Open a new connection to the store, with keys that no other topic has."""
    assert dist.group.WORLD is not None
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # torchrun's store outlives a restart
    shared: Any = dist.group.WORLD.get_group_store()
    return dist.PrefixStore(f"lightning_hpu/{attempt}/{topic}", shared.clone())


class Exchange:
    """Passes values between the hosts, and waits for no card.

    All ranks must make the exchanges of one topic in the same order. By default it waits as long as HCCL would.
    """

    has_peers: ClassVar[bool] = True  # False where one process stands for all ranks, which then say what it says

    def __init__(self, topic: str, timeout: timedelta = timedelta(days=20)) -> None:
        self._topic, self._timeout = topic, timeout
        self._turn = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._topic, self._timeout)  # a copy opens its own connection

    @cached_property
    def _store(self) -> Any:
        _opened[self._topic] += 1  # on first use, so that an exchange which only some ranks have built takes no number
        store = job_store(f"{self._topic}/{_opened[self._topic]}")
        store.set_timeout(self._timeout)
        return store

    def gather(self, value: Any) -> list[Any]:
        """Give each rank's value, in the order of the ranks. The values are small, and travel as JSON."""
        if dist.get_world_size() == 1 or not self.has_peers:
            return [value] * dist.get_world_size()
        for listener in listeners:
            listener(self._topic)
        with interception.joining("exchange", tuple(range(dist.get_world_size()))):
            by_rank = dict(map(json.loads, self._meet(json.dumps([dist.get_rank(), value]) + "\n").splitlines()))
        return [by_rank[rank] for rank in sorted(by_rank)]

    def _meet(self, line: str) -> bytes:
        """Return the lines of all ranks. A stream of batches does this in each step, so it asks the store seldom."""
        store, turn, size = self._store, self._turn, dist.get_world_size()
        self._turn += 1
        store.append("lines", line)
        lines: bytes
        if store.add("arrivals", 1) == self._turn * size:
            lines = store.get("lines")
            store.multi_set(["lines", f"{turn}/all"], ["", lines])
            for key in ("all", "read"):  # all ranks have left the last round
                store.delete_key(f"{turn - 1}/{key}")
        else:
            lines = store.get(f"{turn}/all")
        if dist.get_rank() == 0:  # it may hold the store, and exit right after this
            store.wait([f"{turn}/read"])
        elif store.add("readers", 1) == self._turn * (size - 1):
            store.set(f"{turn}/read", "")
        return lines

    def deliver(self, parcels: Mapping[int, bytes]) -> bytes:
        """Send each parcel to its rank, and give the one for this rank. A rank gets at most one, of any size."""
        prefix, rank = f"{self._turn}/parcel", dist.get_rank()
        for taker, parcel in parcels.items():
            for start in range(0, len(parcel), _PIECE_BYTES):
                self._store.set(f"{prefix}/{taker}/{start}", parcel[start : start + _PIECE_BYTES])
        sent = self.gather([[taker, len(parcel)] for taker, parcel in parcels.items()])
        size = sum(size for of_giver in sent for taker, size in of_giver if taker == rank)
        pieces = []
        for start in range(0, size, _PIECE_BYTES):
            pieces.append(self._store.get(f"{prefix}/{rank}/{start}"))
            self._store.delete_key(f"{prefix}/{rank}/{start}")
        return b"".join(pieces)
