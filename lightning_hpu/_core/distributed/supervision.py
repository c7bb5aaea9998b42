"""Ends the job when a rank fails alone, or waits for one that has gone.

HCCL notices neither: its collectives and barriers wait for ever, and the bridge runs a barrier as the process exits.
A collective is only queued, so the host may hang at any later read of the card. The ranks' counts of calls tell that.
When all ranks fail alike nothing is ended, so a script can catch the error and go on.
"""

import atexit
import json
import os
import sys
import threading
import time
import traceback
import weakref
from contextlib import suppress
from types import FrameType
from typing import Any, NoReturn

import torch.distributed as dist

from lightning_hpu._core import bridge
from lightning_hpu._core.distributed import interception
from lightning_hpu._core.distributed.store import job_store

_POLL_SECONDS = 0.25
_FAILURE_SECONDS = 5.0  # for the other ranks to fail too
_PATIENCE_SECONDS = 30.0  # for a collective to end, once a rank has left
_ENDED, _LEFT, _CALLS = "ended", "left", "calls"
_HINT = "(every rank must make the same calls, `save_checkpoint` among them)"


class RankSupervisor:
    """Serves one process, through all its Trainers."""

    def __init__(self) -> None:
        self._watcher: _Watcher | None = None
        self._failures = 0
        self._error: BaseException | None = None  # the last, until it is known that all ranks have failed
        self._last_error_id = 0

    def start(self) -> None:
        """Call this at the start of each run, once the process group exists."""
        if self._watcher is None:
            atexit.register(self._leave)  # later than the bridge's handler, so it runs before that
            interception.guards.append(lambda _: self._end_if_failed_alone(show_error=True))
        elif self._watcher.is_current():
            self._end_if_failed_alone(show_error=True)
        self._error = None
        if dist.get_world_size() > 1:
            interception.install()
        if self._watcher is None or not self._watcher.is_current():
            interception.queued.clear()
            self._watcher = _Watcher()
            self._watcher.start()

    def note_failure(self, error: BaseException) -> None:
        """From now on, a collective could pair with any of the other ranks'. So it runs only if they all fail too."""
        if self._watcher is None or not self._watcher.is_current():
            return
        self._failures += 1
        self._error, self._last_error_id = error, id(error)
        self._watcher.count(f"failure {self._failures}", 1)

    def _end_if_failed_alone(self, *, show_error: bool) -> None:
        if self._error is None or self._watcher is None:
            return
        deadline = time.monotonic() + _FAILURE_SECONDS
        while (self._watcher.count(f"failure {self._failures}") or 0) < self._watcher.size:
            if time.monotonic() > deadline:
                if show_error:
                    traceback.print_exception(self._error)
                summary = traceback.format_exception_only(self._error)[-1].strip()
                self._watcher.end_job(f"rank {self._watcher.rank} failed with {summary}")
            time.sleep(_POLL_SECONDS / 5)
        self._error = None

    def _leave(self) -> None:
        assert self._watcher is not None
        if self._watcher.is_current():
            uncaught = getattr(sys, "last_value", None)
            if uncaught is not None and self._error is None and id(uncaught) != self._last_error_id:
                self.note_failure(uncaught)
            self._end_if_failed_alone(show_error=False)
            self._watcher.leave()
            dist.destroy_process_group()  # the bridge's own call would hold the GIL, and so stop the watcher
        self._watcher.stop()


class _Watcher(threading.Thread):
    """Learns from the store whether another rank has ended the job or left it."""

    def __init__(self) -> None:
        super().__init__(name="job-watcher", daemon=True)
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._group = weakref.ref(dist.group.WORLD)  # the bridge destroys a group when its last reference goes
        self._store: Any = job_store("supervision")
        self._has_left = False
        self._final_calls: dict[int, dict[tuple[int, ...], int]] = {}  # of each rank that has left
        # A replayed collective passes no dispatcher, and the ranks need not capture their graphs in the same steps.
        self._has_true_counts = not (bridge.is_loaded() and bridge.captures_collectives())
        self._should_stop = threading.Event()

    def is_current(self) -> bool:
        return dist.is_initialized() and self._group() is dist.group.WORLD

    def count(self, key: str, more: int = 0) -> int | None:
        """None once the store has gone, with rank 0."""
        if (store := self._store) is not None:
            try:
                return int(store.add(key, more))
            except RuntimeError:
                self._store = None
        return None

    def leave(self) -> None:
        assert dist.group.WORLD is not None
        self._server = dist.group.WORLD.get_group_store()  # outlives the group, so no rank finds it gone
        self._has_left = True
        if (store := self._store) is not None:
            with suppress(RuntimeError):
                store.append(_CALLS, json.dumps([self.rank, list(interception.queued.items())]) + "\n")
        self.count(_LEFT, 1)

    def stop(self) -> None:
        self._should_stop.set()
        self.join()

    def end_job(self, cause: str) -> NoReturn:
        _report(cause)
        self.count(_ENDED, 1)
        if self.rank == 0:
            time.sleep(2 * _POLL_SECONDS)  # the others must read that before the store goes
        os._exit(1)

    def run(self) -> None:
        call, since = None, 0.0
        while not self._should_stop.wait(_POLL_SECONDS) and (self._has_left or self.is_current()):
            if self.count(_ENDED):
                self.end_job(f"rank {self.rank} has learnt that another rank failed")
            left = self.count(_LEFT)
            if (absent := self._absent_from_a_call(left or 0)) is not None:
                self._should_stop.wait(_PATIENCE_SECONDS)  # the host may be writing a file
                self.end_job(
                    f"rank {self.rank} has made a collective call that rank {absent} left without joining {_HINT}"
                )
            if self._has_left:
                if left in (None, self.size):
                    self._await_last_barrier()
                    return
                continue
            earlier, call = call, None if left == 0 else _main_threads_collective()
            if call is None or call is not earlier:
                since = time.monotonic()
            elif time.monotonic() - since > _PATIENCE_SECONDS:
                self.end_job(f"rank {self.rank} waits in `{call.f_code.co_name}` for a rank that has left {_HINT}")

    def _absent_from_a_call(self, left: int) -> int | None:
        """Find a rank that has left after fewer calls than this one has made with it. The card will wait for ever."""
        if self._has_true_counts and left > len(self._final_calls) and (store := self._store) is not None:
            with suppress(RuntimeError):
                for rank, calls in map(json.loads, store.get(_CALLS).splitlines()):
                    self._final_calls[rank] = {tuple(ranks): count for ranks, count in calls}
        own = dict(interception.queued)
        for rank, calls in self._final_calls.items():
            if any(rank in ranks and count > calls.get(ranks, 0) for ranks, count in own.items()):
                return rank
        return None

    def _await_last_barrier(self) -> None:
        """All ranks have left. But one may have taken an earlier barrier of this rank's for the last."""
        if not self._should_stop.wait(_PATIENCE_SECONDS):
            self.end_job(f"rank {self.rank} has had a barrier more than the others {_HINT}")


def _main_threads_collective() -> FrameType | None:
    """Its call into `torch.distributed`. Ranks that have left do join `destroy_process_group`."""
    innermost = sys._current_frames().get(threading.main_thread().ident or 0)
    stack = [frame for frame, _ in traceback.walk_stack(innermost)]
    calls = [frame for frame in stack if frame.f_globals.get("__name__") == dist.distributed_c10d.__name__]
    return calls[-1] if calls and calls[-1].f_code.co_name != "destroy_process_group" else None


def _report(cause: str) -> None:
    with suppress(OSError, ValueError):  # the output may be closed
        sys.stdout.flush()
        print(f"lightning_hpu: {cause}, so the job ends.", file=sys.stderr, flush=True)


supervisor = RankSupervisor()
