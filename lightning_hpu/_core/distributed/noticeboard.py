"""Tells every rank which ranks have failed or left, and how many calls each had made by then."""

import json
import threading
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from lightning_hpu._core.distributed import interception
from lightning_hpu._core.distributed.store import job_store

Calls = Mapping[tuple[str, tuple[int, ...]], int]
"""Counts as in `interception.made`."""


class Noticeboard:
    """Keeps this rank's copy of the notices that the ranks post in the job's store.

    Each rank numbers its own failures. Ranks that fail alike therefore give a failure the same number.
    """

    def __init__(self) -> None:
        self.is_gone = False  # the store ends with rank 0
        self._store: Any = job_store("supervision")
        self._rank = dist.get_rank()
        self._notices: defaultdict[str, dict[int, Calls]] = defaultdict(dict)
        self._read = 0
        self._lock = threading.Lock()

    def post(self, subject: str) -> None:
        """Post a notice with the calls that this rank has made so far."""
        with suppress(RuntimeError):
            if not self.is_gone:
                notice = [subject, self._rank, list(dict(interception.made).items())]
                self._store.append("notices", json.dumps(notice) + "\n")
                self._store.add("count", 1)

    def refresh(self) -> None:
        """Fetch the new notices. Where there are none, that takes one request."""
        with self._lock:
            try:
                if self.is_gone or self._store.add("count", 0) <= self._read:
                    return
                lines = self._store.get("notices").splitlines()
            except RuntimeError:
                self.is_gone = True
                return
            for subject, rank, calls in map(json.loads, lines[self._read :]):
                self._notices[subject][rank] = {(channel, tuple(ranks)): count for (channel, ranks), count in calls}
            self._read = len(lines)

    def about(self, subject: str) -> dict[int, Calls]:
        """Give the ranks that have posted on a subject, each with its calls."""
        with self._lock:
            return dict(self._notices[subject])


def is_ahead(calls: Calls, other_rank: int, other_calls: Calls, ignored_channels: Collection[str]) -> bool:
    """Tell whether `calls` has one that the other rank must join, and that `other_calls` lacks."""
    return any(
        other_rank in ranks and channel not in ignored_channels and count > other_calls.get((channel, ranks), 0)
        for (channel, ranks), count in dict(calls).items()
    )
