"""Starts the ranks of this host, and ends them all when one has exited with an error or was killed."""

import atexit
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from subprocess import Popen
from typing import Any

import torch.distributed as dist

from lightning_hpu._core import cards
from lightning_hpu._core.distributed.supervision import supervisor

_SUPERVISOR = "LIGHTNING_HPU_SUPERVISOR"  # the process id of rank 0, in the ranks that it started
_POLL_SECONDS = 0.1
_GRACE_SECONDS = 3.0


class LocalRanks:
    """Keeps the processes that local rank 0 has started, through all its runs."""

    def __init__(self) -> None:
        self._processes: list[Popen[Any]] = []
        self._has_failed_unwatched = False  # in the last run, before the ranks had met
        self._is_ending = False

    def start(self, start_processes: Callable[[], list[Popen[Any]]]) -> None:
        # The bridge keeps an inherited module id, which would point every rank at one card.
        own_module = os.environ.pop(cards.MODULE_ID, None)
        os.environ[_SUPERVISOR] = str(os.getpid())
        started: list[Popen[Any]] = []
        try:
            started = start_processes()
        finally:
            del os.environ[_SUPERVISOR]
            if own_module is not None and (not started or cards.is_held()):
                os.environ[cards.MODULE_ID] = own_module
        if started:
            self._processes = started
            threading.Thread(target=self._watch, name="rank-watcher", daemon=True).start()
            atexit.register(self._finish)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Tell the supervisor if the enclosed run fails. Every rank enters this for each run."""
        if _SUPERVISOR in os.environ:
            _end_with_parent(int(os.environ.pop(_SUPERVISOR)))
        self._has_failed_unwatched = False
        try:
            yield
        except BaseException as error:
            self._has_failed_unwatched = not supervisor.is_watching()
            supervisor.note_failure(error)
            if self._processes and isinstance(error, RuntimeError) and "gloo" in str(error).lower():
                # This error only follows from another rank's end. Let the watcher report that one.
                time.sleep(_GRACE_SECONDS)
            raise

    def _watch(self) -> None:
        while True:
            codes = [process.poll() for process in self._processes]
            if self._is_ending:
                return
            for rank, code in enumerate(codes, start=1):
                if code:
                    self._end_job(rank, code)
            if None not in codes:
                return
            time.sleep(_POLL_SECONDS)

    def _end_job(self, failed_rank: int, code: int) -> None:
        self._kill()
        how = f"was killed by signal {-code}" if code < 0 else f"exited with code {code} (its error is above)"
        print(f"lightning_hpu: local rank {failed_rank} {how}, so the job ends.", file=sys.stderr, flush=True)
        sys.stdout.flush()
        os._exit(code if code > 0 else 1)  # the main thread may be stuck in a collective

    def _kill(self) -> None:
        self._is_ending = True
        for process in self._processes:
            process.kill()
            process.wait()

    def _finish(self) -> None:
        if self._has_failed_unwatched or hasattr(sys, "last_value"):
            self._kill()
            return
        if dist.is_initialized():
            dist.destroy_process_group()  # a rank that still expects us fails instead of waiting
        self._watch()


def _end_with_parent(parent: int) -> None:
    """End this rank when the one that started it has gone, since a killed process can end no other."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_POLL_SECONDS)
        os._exit(1)

    threading.Thread(target=watch, name="parent-watcher", daemon=True).start()


local_ranks = LocalRanks()
