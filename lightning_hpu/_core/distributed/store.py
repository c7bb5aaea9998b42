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
        return job_store(f"{self._topic}/{_opened[self._topic]}")

    def gather(self, value: Any) -> list[Any]:
        """Give each rank's value, in the order of the ranks. The values are small, and travel as JSON."""
        if dist.get_world_size() == 1 or not self.has_peers:
            return [value] * dist.get_world_size()
        for listener in listeners:
            listener(self._topic)
        with interception.joining("exchange", tuple(range(dist.get_world_size()))):
            store, turn = self._store, self._turn
            self._turn += 1
            store.append(f"{turn}/values", json.dumps([dist.get_rank(), value]) + "\n")
            if store.add(f"{turn}/arrived", 1) == dist.get_world_size():
                for key in ("values", "arrived", "complete", "readers", "read"):  # all ranks have left the last round
                    store.delete_key(f"{turn - 1}/{key}")
                store.set(f"{turn}/complete", "")
            store.wait([f"{turn}/complete"], self._timeout)
            by_rank = dict(map(json.loads, store.get(f"{turn}/values").splitlines()))
            if store.add(f"{turn}/readers", 1) == dist.get_world_size():
                store.set(f"{turn}/read", "")
            if dist.get_rank() == 0:  # it may hold the store, and exit right after this
                store.wait([f"{turn}/read"], self._timeout)
        return [by_rank[rank] for rank in sorted(by_rank)]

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
