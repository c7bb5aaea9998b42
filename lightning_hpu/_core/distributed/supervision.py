"""Ends the job when a rank waits for one that has failed or left, or when an error is not caught.

HCCL notices neither: its collectives and barriers wait for ever, and the bridge runs a barrier as the process exits.
A collective is only queued, so the host may hang at any later read of the card. The ranks' counts of calls tell that.
When all ranks fail after the same calls nothing is ended, however far apart, so a script can catch the error and go on.
"""

import atexit
import math
import os
import sys
import threading
import time
import traceback
import weakref
from contextlib import suppress
from types import FrameType
from typing import NoReturn

import torch.distributed as dist

from lightning_hpu._core import bridge
from lightning_hpu._core.distributed import interception
from lightning_hpu._core.distributed.noticeboard import Noticeboard, is_ahead

_POLL_SECONDS = 0.25
_FAILURE_SECONDS = 5.0  # for the other ranks to fail too, once an error has ended this rank's script
_PATIENCE_SECONDS = 30.0  # for the host to finish its work, once the job cannot go on
_TIMEOUT_SECONDS = 1800.0  # for the other ranks to fail too, as long as PyTorch would wait in the call that is held
_ENDED, _LEFT = "ended", "left"
_HINT = "(every rank must make the same calls, `save_checkpoint` among them)"


class RankSupervisor:
    """Watches the job for this process, through all its runs."""

    def __init__(self) -> None:
        self.is_wanted = True  # False where something else ends the job
        self._watcher: _Watcher | None = None
        self._last_error_id = 0

    def is_watching(self) -> bool:
        return self._watcher is not None and self._watcher.is_current()

    def start(self) -> None:
        """Begin to watch the process group, unless that is done. Call this at the start of each run."""
        if not self.is_wanted:
            return
        if self._watcher is None:
            atexit.register(self._leave)  # later than the bridge's handler, so it runs before that
            interception.gates.append(self._hold)
        self._hold()
        if dist.get_world_size() > 1:
            interception.install()
        if not self.is_watching():
            interception.made.clear()
            self._watcher = _Watcher()
            self._watcher.start()

    def note_failure(self, error: BaseException) -> None:
        """Tell the other ranks that this one has failed, and hold its further calls until they all have."""
        if self._watcher is not None and self.is_watching():
            self._last_error_id = id(error)
            self._watcher.note_failure(error)

    def _hold(self) -> None:
        """Wait until all ranks have failed as this one has. Until then its call could pair with any of theirs."""
        if (watcher := self._watcher) is not None and watcher.error is not None and watcher.is_current():
            if not watcher.await_the_others(_TIMEOUT_SECONDS, is_leaving=False):
                watcher.end_for_failure("no other rank has failed in time")
            watcher.error = None

    def _leave(self) -> None:
        watcher = self._watcher
        assert watcher is not None
        if watcher.is_current():
            uncaught = getattr(sys, "last_value", None)
            if uncaught is not None and id(uncaught) != self._last_error_id:
                self.note_failure(uncaught)
            if watcher.error is not None:  # the barrier at exit could pair with one of the others' too
                seconds = _TIMEOUT_SECONDS if uncaught is None else _FAILURE_SECONDS
                if not watcher.await_the_others(seconds, is_leaving=True) and uncaught is not None:
                    watcher.end_for_failure("the script did not catch that")
                watcher.error = None
            watcher.leave()
            dist.destroy_process_group()  # the bridge's own call would hold the GIL, and so stop the watcher
        watcher.stop()


class _Watcher(threading.Thread):
    """Compares this rank's calls with those of the ranks that have failed or left."""

    def __init__(self) -> None:
        super().__init__(name="job-watcher", daemon=True)
        self.error: BaseException | None = None  # the last, until it is known that all ranks have failed alike
        self._rank, self._size = dist.get_rank(), dist.get_world_size()
        self._group = weakref.ref(dist.group.WORLD)  # the bridge destroys a group when its last reference goes
        self._board = Noticeboard()
        self._failures = 0
        self._has_left = False
        # A replayed collective passes no dispatcher, and the ranks need not capture their graphs in the same steps.
        self._uncounted = {"hpu"} if bridge.is_loaded() and bridge.captures_collectives() else set()
        self._since: dict[str, tuple[object, float]] = {}
        self._should_stop = threading.Event()

    def is_current(self) -> bool:
        return dist.is_initialized() and self._group() is dist.group.WORLD

    # What the main thread calls

    def note_failure(self, error: BaseException) -> None:
        self._failures += 1
        self.error = error
        self._board.post(f"failed {self._failures}")

    def await_the_others(self, seconds: float, *, is_leaving: bool) -> bool:
        """Wait until every rank has failed too, and tell whether that happened in time. End the job if it cannot.

        To a rank that is leaving, it is as good if another has left.
        """
        deadline = time.monotonic() + min(seconds, _PATIENCE_SECONDS if self._uncounted else math.inf)
        while True:
            self._board.refresh()
            failed, left = self._board.about(f"failed {self._failures}"), self._board.about(_LEFT)
            if finding := self._deadlock_after_failure():
                self.end_for_failure(finding)
            if len(failed | left if is_leaving else failed) == self._size:
                return True
            if not is_leaving and (finished := left.keys() - failed.keys()):
                self.end_for_failure(f"rank {min(finished)} has finished without that error")
            if self._board.is_gone:
                self.end_for_failure("rank 0 has gone")
            if time.monotonic() > deadline:
                if self._uncounted:
                    self.end_for_failure("the other ranks may be waiting for it in a replayed collective")
                return False
            time.sleep(_POLL_SECONDS / 5)

    def end_for_failure(self, finding: str) -> NoReturn:
        error = self.error
        assert error is not None
        if error is not getattr(sys, "last_value", None):  # Python has printed that one
            traceback.print_exception(error)
        summary = traceback.format_exception_only(error)[-1].strip()
        self._end_job(f"rank {self._rank} failed with {summary}, and {finding}")

    def leave(self) -> None:
        assert dist.group.WORLD is not None
        self._server = dist.group.WORLD.get_group_store()  # outlives the group, so no rank finds it gone
        self._has_left = True
        self._board.post(_LEFT)

    def stop(self) -> None:
        self._should_stop.set()
        self.join()

    # The thread

    def run(self) -> None:
        while not self._should_stop.wait(_POLL_SECONDS) and (self._has_left or self.is_current()):
            self._board.refresh()
            if self._board.about(_ENDED):
                self._end_job(f"rank {self._rank} has learnt that another rank failed")
            self._check_failed_ranks()
            self._check_ranks_that_left()

    def _check_failed_ranks(self) -> None:
        """Tell a failed rank that this one waits for it. The failed one ends the job, since it has the error."""
        number = self._failures + 1
        while failed := self._board.about(f"failed {number}"):
            waits = any(is_ahead(interception.made, *notice, self._uncounted) for notice in failed.items())
            # A call that is refused at once is counted for a moment, so look twice.
            if self._lasts(f"waiting {number}", waits, 0) and self._rank not in self._board.about(f"waits {number}"):
                self._board.post(f"waits {number}")
            number += 1
        finding = self.error is not None and self._deadlock_after_failure()
        if self._lasts("deadlock", bool(finding) and not _main_thread_is_saving(), _PATIENCE_SECONDS):
            self.end_for_failure(str(finding))

    def _check_ranks_that_left(self) -> None:
        left = self._board.about(_LEFT)
        ignored = self._uncounted | {"barrier"}  # one of this rank's pairs with the barrier that the other exits with
        absent = [rank for rank, calls in left.items() if is_ahead(interception.made, rank, calls, ignored)]
        if self._lasts("absence", bool(absent), _PATIENCE_SECONDS):
            self._end_job(
                f"rank {self._rank} has made a collective call that rank {absent[0]} left without joining {_HINT}"
            )
        is_anyone_gone = bool(left) or self._board.is_gone
        call = _main_threads_collective() if is_anyone_gone and not (self._has_left or self.error) else None
        if self._lasts("call", call, _PATIENCE_SECONDS) and call is not None:
            self._end_job(f"rank {self._rank} waits in `{call.f_code.co_name}` for a rank that has left {_HINT}")
        have_all_left = self._has_left and (len(left) == self._size or self._board.is_gone)
        if self._lasts("last barrier", have_all_left and not absent, _PATIENCE_SECONDS):
            self._end_job(f"rank {self._rank} has had a barrier more than the others {_HINT}")

    def _deadlock_after_failure(self) -> str | None:
        """Describe a call that can no longer pair with its like, if there is one since this rank has failed."""
        if waiting := self._board.about(f"waits {self._failures}"):
            return f"rank {min(waiting)} waits for it"
        stopped = self._board.about(_LEFT) | self._board.about(f"failed {self._failures}")
        if (own := stopped.get(self._rank)) is not None:
            for rank, calls in stopped.items():
                if is_ahead(calls, self._rank, own, self._uncounted) or is_ahead(own, rank, calls, self._uncounted):
                    return f"rank {rank} has stopped after other collective calls"
        return None

    def _lasts(self, name: str, state: object, seconds: float) -> bool:
        """Tell whether every look for more than `seconds` has found this same state, and the state is true."""
        earlier, since = self._since.get(name, (None, 0.0))
        if state is not earlier:
            self._since[name] = state, time.monotonic()
            return False
        return bool(state) and time.monotonic() - since > seconds

    def _end_job(self, cause: str) -> NoReturn:
        with suppress(OSError, ValueError):  # the output may be closed
            sys.stdout.flush()
            print(f"lightning_hpu: {cause}, so the job ends.", file=sys.stderr, flush=True)
        self._board.post(_ENDED)
        if self._rank == 0:
            time.sleep(2 * _POLL_SECONDS)  # the others must read that before the store goes
        os._exit(1)


def _main_threads_frames() -> list[FrameType]:
    innermost = sys._current_frames().get(threading.main_thread().ident or 0)
    return [frame for frame, _ in traceback.walk_stack(innermost)]


def _main_threads_collective() -> FrameType | None:
    """Find the main thread's call into `torch.distributed`. Ranks that have left do join `destroy_process_group`."""
    calls = [one for one in _main_threads_frames() if one.f_globals.get("__name__") == dist.distributed_c10d.__name__]
    return calls[-1] if calls and calls[-1].f_code.co_name != "destroy_process_group" else None


def _main_thread_is_saving() -> bool:
    """Tell from the names of its functions whether the main thread is rescuing the run, which may take minutes."""
    return any(frame.f_code.co_name.startswith(("save", "on_exception")) for frame in _main_threads_frames())


supervisor = RankSupervisor()
