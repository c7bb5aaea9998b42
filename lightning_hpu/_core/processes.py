"""Runs a function in forked processes: a card serves one process, and importing Lightning anew takes seconds."""

import gc
import multiprocessing
import os
import pickle
import signal
import socket
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, TypeVar

from lightning_hpu._core import bridge, recipe_cache
from lightning_hpu._core.cards import MODULE_ID

T = TypeVar("T")
_OF_A_JOB = ("WORLD_SIZE", "RANK", "LOCAL_RANK", "NODE_RANK", "MASTER_ADDR", "MASTER_PORT")


class ProcessError(RuntimeError):
    """A process ended without a result."""


def for_ranks(environment: Mapping[str, str], count: int) -> list[dict[str, str]]:
    """Make an environment for each rank of a new job on this host."""
    shared = {name: value for name, value in environment.items() if name not in _OF_A_JOB}
    shared[recipe_cache.SWITCH] = "0"  # a trial counts its compilations, and leaves no files
    if count == 1:
        return [shared]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        shared.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(probe.getsockname()[1]), GLOO_SOCKET_IFNAME="lo")
    shared.pop(MODULE_ID, None)
    return [{**shared, "WORLD_SIZE": str(count), "RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)]


def in_forks(
    function: Callable[[], T],
    environments: Sequence[Mapping[str, str]],
    seconds: float | None = None,
    *,
    with_children: bool = False,
) -> list[T]:
    """Run `function` in one process for each environment, all at once. When one fails, all end.

    `with_children` also ends what they have started, such as a loader's workers, which would keep the card busy.
    """
    if bridge.is_loaded():
        raise ValueError("The Gaudi bridge is loaded already, and would not survive a fork. Use `lightning-hpu`.")
    with tempfile.TemporaryDirectory() as folder:
        results = [Path(folder, str(index)) for index in range(len(environments))]
        fork = multiprocessing.get_context("fork").Process
        pairs = zip(environments, results, strict=True)
        processes = [fork(target=_run, args=(function, *pair, with_children)) for pair in pairs]
        try:
            for process in processes:
                process.start()
            _wait(processes, seconds)
        finally:
            for process in processes:
                if process.pid:
                    process.kill()
                    if with_children:
                        with suppress(ProcessLookupError):
                            os.killpg(process.pid, signal.SIGKILL)
                    process.join()
        if not all(result.exists() and result.stat().st_size for result in results):
            raise ProcessError("The process exited before it had finished.")
        return [pickle.loads(result.read_bytes()) for result in results]


def _run(function: Callable[[], Any], environment: Mapping[str, str], result: Path, leads_group: bool) -> None:
    if leads_group:
        os.setsid()
    gc.freeze()  # a collection would copy every page of the parent
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # the script starts as a new process would, without our handler
    os.environ.clear()
    os.environ.update(environment)
    with result.open("wb") as file:  # opened first, since the function may make all later writes private
        data = pickle.dumps(function())
        file.seek(0)  # a fork of this process may have returned too
        file.write(data)


def _wait(processes: Sequence[Any], seconds: float | None) -> None:
    start = time.monotonic()
    while True:
        codes = [process.exitcode for process in processes]
        if code := next(filter(None, codes), None):
            how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
            raise ProcessError(f"The process {how}.")
        if None not in codes:
            return
        if seconds is not None and time.monotonic() - start > seconds:
            raise ProcessError(f"The process did not finish in {seconds:g} s.")
        wait([process.sentinel for process, code in zip(processes, codes, strict=True) if code is None], timeout=1)
