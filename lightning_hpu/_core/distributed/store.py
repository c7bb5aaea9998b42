"""The job's key-value store, through which ranks talk without their cards."""

import itertools
import json
import os
from collections import Counter
from datetime import timedelta
from functools import cached_property
from typing import Any

import torch.distributed as dist

_opened: Counter[str] = Counter()


def job_store(topic: str) -> dist.Store:
    """A connection of its own."""
    assert dist.group.WORLD is not None
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # torchrun's store outlives a restart
    shared: Any = dist.group.WORLD.get_group_store()
    return dist.PrefixStore(f"lightning_hpu/{attempt}/{topic}", shared.clone())


class Exchange:
    """An all-gather of small values between the hosts. It waits for no card.

    All ranks must make the exchanges of one topic in the same order. By default it waits as long as HCCL would.
    """

    def __init__(self, topic: str, timeout: timedelta = timedelta(days=20)) -> None:
        _opened[topic] += 1
        self._topic, self._timeout = f"{topic}/{_opened[topic]}", timeout
        self._rounds = itertools.count()

    @cached_property
    def _store(self) -> Any:
        return job_store(self._topic)

    def gather(self, value: Any) -> list[Any]:
        """Each rank's value, in the order of the ranks."""
        if dist.get_world_size() == 1:
            return [value]
        store, turn = self._store, next(self._rounds)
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
