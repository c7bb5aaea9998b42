"""Real processes for tests: forked where that will do, since importing Lightning takes seconds."""

import gc
import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest
import torch

import lightning_hpu

ROOT = Path(__file__).parent.parent
TIME_LIMIT = 240
BARE = {"LIGHTNING_HPU_FIXES": "0"}


def _forget_deepspeed(parent):
    """DeepSpeed chooses its device when it is imported, as by `save_pretrained`, and the parent has no card."""
    if os.getppid() == parent:
        for module in [name for name in sys.modules if name.partition(".")[0] == "deepspeed"]:
            del sys.modules[module]


os.register_at_fork(after_in_child=partial(_forget_deepspeed, os.getpid()))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def fork_ranks(function, *, ranks=1, cards=None, lazy=False, env=None):
    """Run `function` on each rank and return the results. `cards=0` emulates nothing; `env` may take the rank."""
    with tempfile.TemporaryDirectory() as folder, socket.socket() as reserved:
        # While this is bound, the system gives the port to no other test, and rank 0 can still listen on it.
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        return _fork_ranks(function, Path(folder), str(reserved.getsockname()[1]), ranks, cards, lazy, env)


def _fork_ranks(function, folder, port, ranks, cards, lazy, env):
    def run(rank):
        gc.freeze()  # a collection would walk, and so copy, the whole heap of the parent
        torch.set_num_threads(1)  # renews torch's thread pool now; threads that load weights would race to do it
        try:
            os.environ["PT_HPU_LAZY_MODE"] = str(int(lazy))
            if ranks > 1:
                os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, WORLD_SIZE=str(ranks))
                os.environ.update(LOCAL_RANK=str(rank), RANK=str(rank))
            for name, value in (env(rank) if callable(env) else env or {}).items():
                if value is None:
                    os.environ.pop(name, None)
                else:
                    os.environ[name] = value
            if cards != 0:
                lightning_hpu.emulate(cards or ranks)
            from lightning.pytorch.utilities import rank_zero_only

            rank_zero_only.rank = rank
            (folder / f"{rank}.result").write_bytes(pickle.dumps(function()))
        except BaseException:
            (folder / f"{rank}.error").write_text(traceback.format_exc(limit=-12))
            sys.exit(1)
        # Rank 0 holds the job's store, and a fork skips the barrier that a real process makes as it exits.
        patience = time.monotonic() + 5
        while rank == 0 and len(list(folder.glob("*.result"))) < ranks and time.monotonic() < patience:
            time.sleep(0.01)

    processes = [multiprocessing.get_context("fork").Process(target=run, args=(rank,)) for rank in range(ranks)]
    for process in processes:
        process.start()
    deadline = time.monotonic() + TIME_LIMIT
    try:
        while (alive := [p.sentinel for p in processes if p.exitcode is None]) and time.monotonic() < deadline:
            multiprocessing.connection.wait(alive, timeout=1)
            if any(process.exitcode for process in processes):
                break
        codes = [process.exitcode for process in processes]
    finally:
        for process in processes:
            process.kill()
            process.join()
    if codes != [0] * ranks:
        errors = sorted(folder.glob("*.error"), key=os.path.getmtime)
        pytest.fail(f"Exit codes {codes}\n" + "\n".join(error.read_text() for error in errors), pytrace=False)
    return [pickle.loads((folder / f"{rank}.result").read_bytes()) for rank in range(ranks)]


def start(*command, env=None):
    """A fresh process in a session of its own, with both outputs on one pipe."""
    variables = {**os.environ, "PYTHONPATH": str(ROOT), **(env or {})}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    return subprocess.Popen([str(part) for part in command], env=variables, **options)


def finish(process, *, expect_failure=False):
    """The output, once every process that holds the pipe has ended."""
    try:
        output = process.communicate(timeout=TIME_LIMIT)[0]
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    assert bool(process.returncode) == expect_failure, output
    return output


def python(*arguments, env=None, expect_failure=False):
    return finish(start(sys.executable, *arguments, env=env), expect_failure=expect_failure)
