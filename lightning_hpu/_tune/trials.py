"""Runs each trial in processes of its own, and joins what their ranks have measured."""

import dataclasses
import math
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager

from lightning_hpu._check.script_runner import ScriptRunner
from lightning_hpu._check.stopwatch import Lap
from lightning_hpu._check.timing import Measurement, Timing, Trial
from lightning_hpu._core.processes import ProcessError, for_ranks, in_forks
from lightning_hpu._tune.search import TrialError

_LINES_OF_OUTPUT = 30


class Trials:
    """Runs trials on as many ranks as the script asks for.

    Args:
        new_runner: Gives a runner, and afterwards drops what its script has written.
    """

    def __init__(
        self, new_runner: Callable[[], AbstractContextManager[ScriptRunner]], environment: Mapping[str, str]
    ) -> None:
        self._new_runner, self._environment = new_runner, environment
        self._ranks = 1

    def measure(self, trial: Trial, seconds: float) -> Measurement:
        start = time.monotonic()
        for _ in range(2):  # only the script can tell how many ranks it needs
            measurements = self._run(trial, math.ceil(seconds))
            if measurements[0].ranks == self._ranks:
                return of_all_ranks(measurements)
            self._ranks, seconds = measurements[0].ranks, seconds - (time.monotonic() - start)
        raise TrialError("the script builds Trainers or Fabrics for different numbers of cards before it trains")

    def _run(self, trial: Trial, seconds: float) -> list[Measurement]:
        with self._new_runner() as runner:
            timing = Timing(runner, trial)
            try:
                return in_forks(timing.run, for_ranks(self._environment, self._ranks), seconds, with_children=True)
            except ProcessError as error:
                errors, output = (
                    path.read_text(errors="replace").splitlines() if path.exists() else []
                    for path in (timing.error, timing.output)
                )
                reason = errors[0] if errors else str(error).replace("The process", "it").rstrip(".")
                raise TrialError(reason, "\n".join(output[-_LINES_OF_OUTPUT:])) from None


def of_all_ranks(ranks: list[Measurement]) -> Measurement:
    """Take the cost of the slowest rank, the memory of the fullest, and the losses of all."""
    laps, steps = zip(*(rank.laps for rank in ranks), strict=False), zip(*(rank.losses for rank in ranks), strict=False)
    return dataclasses.replace(
        ranks[0],
        warmup_cost=max(rank.warmup_cost for rank in ranks),
        laps=[Lap(max(one.cost for one in lap), any(one.has_compiled for one in lap)) for lap in laps],
        losses=[[loss for losses in step for loss in losses] for step in steps],
        peak_memory_bytes=max(rank.peak_memory_bytes for rank in ranks),
    )
