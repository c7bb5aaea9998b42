"""Starts one process per card, and sees to it that they end together."""

import atexit
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from lightning.fabric.utilities.distributed import _set_num_threads_if_needed
from lightning.pytorch.strategies.launchers import _SubprocessScriptLauncher
from typing_extensions import override

from lightning_hpu import bridge
from lightning_hpu._core.distributed.supervision import supervisor
from lightning_hpu.accelerator import MODULE_ID

_SUPERVISOR = "LIGHTNING_HPU_SUPERVISOR"  # the process id of rank 0, in the ranks that it started
_POLL_SECONDS = 0.1
_GRACE_SECONDS = 3.0


class SupervisingLauncher(_SubprocessScriptLauncher):
    """Ends the ranks that it started when one of them has ended with an error, or was killed."""

    _has_failed = False  # in the last run of any Trainer
    _is_ending_ranks = False

    @override
    def launch(self, function: Callable[..., Any], *args: Any, trainer: Any = None, **kwargs: Any) -> Any:
        self.cluster_environment.validate_settings(num_devices=self.num_processes, num_nodes=self.num_nodes)
        if not self.cluster_environment.creates_processes_externally:
            self._start_ranks()
        elif _SUPERVISOR in os.environ:
            _end_with_parent(int(os.environ.pop(_SUPERVISOR)))
        _set_num_threads_if_needed(num_processes=self.num_processes)
        SupervisingLauncher._has_failed = False
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            SupervisingLauncher._has_failed = True
            supervisor.note_failure(error)
            if self.procs and isinstance(error, RuntimeError) and "gloo" in str(error).lower():
                # Only the echo of another rank's end. Let the watcher report that one.
                time.sleep(_GRACE_SECONDS)
            raise

    def _start_ranks(self) -> None:
        # The bridge keeps an inherited module id, which would point every rank at one card.
        own_module = os.environ.pop(MODULE_ID, None)
        os.environ[_SUPERVISOR] = str(os.getpid())
        try:
            self._call_children_scripts()
        finally:
            del os.environ[_SUPERVISOR]
            if own_module is not None and (not self.procs or _holds_card()):
                os.environ[MODULE_ID] = own_module
        if self.procs:
            threading.Thread(target=self._watch_ranks, name="rank-watcher", daemon=True).start()
            atexit.register(self._finish)

    def _watch_ranks(self) -> None:
        while not self._exit_if_a_rank_failed():
            time.sleep(_POLL_SECONDS)

    def _exit_if_a_rank_failed(self) -> bool:
        """Return whether there is nothing left to watch."""
        codes = [process.poll() for process in self.procs]
        if self._is_ending_ranks:
            return True
        for rank, code in enumerate(codes, start=1):
            if code:
                self._end_ranks()
                how = f"was killed by signal {-code}" if code < 0 else f"exited with code {code} (its error is above)"
                print(f"lightning_hpu: local rank {rank} {how}, so the job ends.", file=sys.stderr, flush=True)
                sys.stdout.flush()
                os._exit(code if code > 0 else 1)  # the main thread may be stuck in a collective
        return None not in codes

    def _end_ranks(self) -> None:
        self._is_ending_ranks = True
        for process in self.procs:
            process.kill()
            process.wait()

    def _finish(self) -> None:
        if self._has_failed or hasattr(sys, "last_value"):
            return self._end_ranks()
        if dist.is_initialized():
            dist.destroy_process_group()  # a rank that still expects us fails instead of waiting
        self._watch_ranks()


def _holds_card() -> bool:
    return bridge.is_loaded() and bool(bridge.hpu().is_initialized())


def _end_with_parent(parent: int) -> None:
    """Covers the one case that rank 0 cannot: being killed itself."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_POLL_SECONDS)
        os._exit(1)

    threading.Thread(target=watch, name="parent-watcher", daemon=True).start()
