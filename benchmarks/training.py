"""Timed training through the Trainer, in this process or on two CPU ranks."""

import itertools
import logging
import operator
import os
import socket
import statistics
import threading
import traceback
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from time import perf_counter
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_only
from torch import Tensor

from .harness import clock

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
_TIME_LIMIT, _WARMUP_TURNS = 900, 3

logging.getLogger("lightning").setLevel(logging.ERROR)
for name in ("lightning.pytorch", "lightning.fabric"):
    logging.getLogger(name).setLevel(logging.ERROR)
warnings.filterwarnings("ignore", module="lightning")


class _Turns(Callback):
    """Trains only while it has the turn, and passes that on after `steps` steps.

    A step counts from the start of one batch to the start of the next, so that the loop's own work counts too.
    """

    next: "_Turns"

    def __init__(self, steps: int) -> None:
        self.turn, self.is_ready = threading.Semaphore(0), threading.Event()
        self.seconds: list[float] = []  # the median step of each turn
        self._steps = steps
        self._starts: list[float] = []

    def on_train_batch_start(self, *_: Any) -> None:
        self._starts.append(perf_counter())
        if not self.is_ready.is_set():
            self.is_ready.set()
        elif len(self._starts) > self._steps:
            self.seconds.append(statistics.median(b - a for a, b in itertools.pairwise(self._starts)))
            self.next.turn.release()
        else:
            return
        self.turn.acquire()
        self._starts = [perf_counter()]

    def after_fit(self, fit: Future[None]) -> None:
        if error := fit.exception():  # the other runs, and the other rank, would wait for ever
            traceback.print_exception(error)
            os._exit(1)
        self.next.turn.release()


def step_ratios(
    runs: Sequence[Callable[[], tuple[Trainer, LightningModule]]],
    batches: Tensor,
    *,
    check: Callable[[Any, Any], None],
    rounds: int,
    steps_per_turn: int = 1,
    loader: Callable[[Tensor], Any] = iter,
) -> list[list[float]]:
    """For each run but the first, its step time over that of the first, per round. `check` gets their modules.

    The machine's speed drifts by more than strategies differ. So the runs of a round are alive together, each in a
    thread, and take turns. A round's figure is the median over its turns.
    """
    ratios: list[list[float]] = [[] for _ in runs[1:]]
    for index in range(rounds):
        made, turns = [run() for run in runs], [_Turns(steps_per_turn) for _ in runs]
        _take_turns(list(zip(made, turns, strict=True))[:: -1 if index % 2 else 1], lambda: loader(batches))
        for figures, (_, module), other in zip(ratios, made[1:], turns[1:], strict=True):
            check(made[0][1], module)
            pairs = list(zip(other.seconds, turns[0].seconds, strict=True))[_WARMUP_TURNS:]
            figures.append(statistics.median(itertools.starmap(operator.truediv, pairs)))
    return ratios


def _take_turns(runs: list[tuple[tuple[Trainer, LightningModule], _Turns]], new_loader: Callable[[], Any]) -> None:
    with ThreadPoolExecutor(len(runs)) as threads:
        for ((trainer, module), mine), (_, following) in itertools.pairwise([*runs, runs[0]]):
            mine.next = following
            trainer.callbacks.append(mine)
            threads.submit(trainer.fit, module, new_loader()).add_done_callback(mine.after_fit)
            mine.is_ready.wait()  # one by one, since setting up has collectives
        runs[0][1].turn.release()


def on_ranks(work: Callable[[], Any], ranks: int = 2) -> Any:
    """What `work` returns on rank 0. Each rank has one thread."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    job = torch.multiprocessing.spawn(_run_rank, (work, ranks, port, results), ranks, join=False)
    deadline = clock("cpu") + _TIME_LIMIT
    while not job.join(timeout=1):
        if clock("cpu") > deadline:
            for process in job.processes:
                process.kill()
    return results.get()


def _run_rank(rank: int, work: Callable[[], Any], ranks: int, port: int, results: Any) -> None:
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    os.environ.update(WORLD_SIZE=str(ranks), RANK=str(rank), LOCAL_RANK=str(rank))
    rank_zero_only.rank = rank
    torch.set_num_threads(1)
    result = work()
    if rank == 0:
        results.put(result)
