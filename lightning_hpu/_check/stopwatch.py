"""Times the warm-up of a run, and its later steps in a few laps."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

_LAPS = 5


class Lap(NamedTuple):
    """What a step cost on average, over a few steps, and whether a graph was compiled among them."""

    cost: float
    has_compiled: bool


@dataclass
class Stopwatch:
    """Reads the clock only between laps, since each reading waits for the card, and the host would else run ahead.

    Args:
        clock: Gives its reading once the card has caught up.
        compilations: Gives the number of graphs that have been compiled so far.
    """

    warmup_steps: int
    timed_steps: int
    clock: Callable[[], float]
    compilations: Callable[[], int]

    def __post_init__(self) -> None:
        self.steps, self.warmup_cost = 0, 0.0
        self.laps: list[Lap] = []
        self._ends = {self.warmup_steps + self.timed_steps * lap // _LAPS for lap in range(_LAPS + 1)}
        self._since: float | None = None
        self._cost, self._lap_start, self._has_compiled = 0.0, 0, False

    @property
    def is_done(self) -> bool:
        return self.steps >= self.warmup_steps + self.timed_steps

    def resume(self) -> None:
        if self._since is None:
            self._since, self._compilations = self.clock(), self.compilations()

    def pause(self) -> None:
        """Leave out what happens until `resume`."""
        if self._since is not None:
            self._cost += self.clock() - self._since
            self._has_compiled |= self.compilations() > self._compilations
            self._since = None

    def end_step(self) -> None:
        self.steps += 1
        if self.steps not in self._ends:
            return
        self.pause()
        if self.steps == self.warmup_steps:
            self.warmup_cost = self._cost
        else:
            self.laps.append(Lap(self._cost / (self.steps - self._lap_start), self._has_compiled))
        self._cost, self._lap_start, self._has_compiled = 0.0, self.steps, False
        self.resume()
