"""Two sides of a comparison, alternated within one run, so that the machine's moods hit both alike."""

import gc
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import torch

# The work of one round. It returns what it computed, or a `Timed` if only a part of it is to count.
Side = Callable[[], Any]


@dataclass(frozen=True)
class Timed:
    value: Any
    seconds: float


@dataclass(frozen=True)
class Result:
    """One figure per round. Higher is better unless `at_most` is the target."""

    name: str
    figures: Sequence[float]
    at_least: float | None = None
    at_most: float | None = None

    def __str__(self) -> str:
        median, low, high = statistics.median(self.figures), min(self.figures), max(self.figures)
        if self.at_most is not None:
            target, is_met = f"at most {self.at_most:.2f}", median <= self.at_most
        else:
            target, is_met = f"at least {self.at_least:.2f}" if self.at_least else "", median >= (self.at_least or 0)
        spread = f"{low:.2f} to {high:.2f}" if len(self.figures) > 1 else ""
        return f"| {self.name} | {median:.2f} | {spread} | {target}{'' if is_met else ', missed'} |"


def compare(
    ours: Side,
    theirs: Side,
    *,
    check: Callable[[Any, Any], None] = torch.testing.assert_close,
    device: str = "cpu",
    rounds: int = 5,
) -> list[float]:
    """Their time over ours, per round. An untimed first round warms both up, and `check` compares its results."""
    check(_time(ours, device).value, _time(theirs, device).value)
    ratios = []
    for index in range(rounds):
        order = (ours, theirs) if index % 2 else (theirs, ours)
        seconds = {side: _time(side, device).seconds for side in order}
        ratios.append(seconds[theirs] / seconds[ours])
    return ratios


def clock(device: str) -> float:
    """The time at which the device has caught up with the host."""
    torch.get_device_module(device).synchronize()
    return perf_counter()


def _time(side: Side, device: str) -> Timed:
    gc.collect()
    start = clock(device)
    value = side()
    return value if isinstance(value, Timed) else Timed(value, clock(device) - start)
