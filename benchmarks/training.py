"""Timed training through the Trainer, in this process or on two CPU ranks."""

import itertools
import logging
import os
import socket
import statistics
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_only

from .harness import clock

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
_TIME_LIMIT = 900

logging.getLogger("lightning").setLevel(logging.ERROR)
for name in ("lightning.pytorch", "lightning.fabric"):
    logging.getLogger(name).setLevel(logging.ERROR)
warnings.filterwarnings("ignore", module="lightning")


class StepTimes(Callback):
    """From the start of each batch to the start of the next, so that the loop's own work counts too."""

    def __init__(self) -> None:
        self._starts: list[float] = []

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        self._starts.append(clock(trainer.strategy.root_device.type))

    def median(self, warmup: int = 2) -> float:
        return statistics.median(later - earlier for earlier, later in itertools.pairwise(self._starts[warmup:]))


def step_seconds(module: LightningModule, batches: Iterable[Any], **options: Any) -> float:
    times = StepTimes()
    Trainer(accelerator="cpu", max_epochs=1, callbacks=times, **QUIET, **options).fit(module, batches)
    return times.median()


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
