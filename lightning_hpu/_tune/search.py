"""Tries the candidates within a budget of time, and chooses the fastest whose losses agree with plain eager's."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

from lightning_hpu._check.timing import Measurement, Trial
from lightning_hpu._core.parallel.refusals import LAZY_MODE
from lightning_hpu._tune import agreement
from lightning_hpu._tune.candidates import FURTHER, MODES, PLAIN_EAGER, PLAIN_LAZY, Candidate

REFERENCE, AGREE, WITHIN_NOISE, DIFFER = "reference", "agree", "agree within noise", "differ"
LEAST_WARMUP = 3  # an HPU graph is tried in the first step, captured in the second and replayed in the third
LEAST_TIMED = 2

_LEAST_GAIN = 0.02  # two processes differ by about so much, however steady each one is
_ENOUGH_LAPS = 3
_NO_TIME = "the budget ran out"


class TrialError(Exception):
    """A run gave no measurement. `output` is the end of what it printed."""

    def __init__(self, reason: str, output: str = "") -> None:
        super().__init__(reason)
        self.output = output


@dataclass
class Row:
    """What became of one candidate."""

    candidate: Candidate
    measurement: Measurement | None = None
    losses: str = ""  # the verdict on them
    failure: TrialError | None = None
    is_confirmed: bool = False  # its losses have been compared without dropout too

    @property
    def is_eligible(self) -> bool:
        return self.losses in (REFERENCE, AGREE, WITHIN_NOISE)

    @property
    def is_steady(self) -> bool:
        """Whether there are enough laps in which nothing was compiled."""
        laps = self.measurement.laps if self.measurement else []
        return sum(not lap.has_compiled for lap in laps) >= min(_ENOUGH_LAPS, len(laps))

    @property
    def cost(self) -> float:
        """The median cost of a step."""
        return statistics.median(self._costs())

    @property
    def spread(self) -> float:
        """Half the range of the laps. The slowest of five is left out, since one hiccup would hide any gain."""
        costs = sorted(self._costs())[: _ENOUGH_LAPS + 1]
        return (costs[-1] - costs[0]) / 2

    def _costs(self) -> list[float]:
        assert self.measurement is not None
        return [lap.cost for lap in self.measurement.laps if not (lap.has_compiled and self.is_steady)]

    def beats(self, other: "Row") -> bool:
        return other.cost - self.cost > max(self.spread + other.spread, _LEAST_GAIN * other.cost)


@dataclass
class Search:
    """One search. Its rows stay valid if it is interrupted.

    Args:
        measure: Runs a trial within so many seconds, or raises `TrialError`.
        tell: Shows a line of progress.
        describe: Puts a finished row into words.
        mode: The only mode that may win, if the user has named one.
    """

    measure: Callable[[Trial, float], Measurement]
    warmup_steps: int
    timed_steps: int
    budget_seconds: float
    tell: Callable[[str], None]
    describe: Callable[[Row], str]
    mode: str | None = None
    clock: Callable[[], float] = time.monotonic

    def __post_init__(self) -> None:
        self.rows: list[Row] = []
        self.reference: Row | None = None
        self._deadline = self.clock() + self.budget_seconds
        self._limit = self.budget_seconds / 2  # for one run, so that a hang leaves time for the others
        self._reruns: dict[tuple[bool, bool], Measurement | TrialError] = {}

    def run(self) -> None:
        # A model that only fits the card in lazy mode can still be tuned.
        if not (self._try_reference(PLAIN_EAGER) or (self.mode != "eager" and self._try_reference(PLAIN_LAZY))):
            return
        for candidate in MODES:
            if self.mode in (None, candidate.mode) and all(row.candidate != candidate for row in self.rows):
                self._try(candidate)
        for switch in FURTHER:
            if (best := self._confirmed_best()) is None:
                return
            assert best.measurement is not None
            suits = switch.mode in (None, best.candidate.mode) and switch.part in (None, *best.measurement.parts)
            if suits and switch.name not in best.measurement.refused:
                self._try(best.candidate.adding(switch))
        self._confirmed_best()

    @property
    def best(self) -> Row | None:
        """The winner so far. A later row takes over only if it is faster by more than the spread."""
        best = None
        for row in self.rows:
            if row.is_eligible and self.mode in (None, row.candidate.mode) and (best is None or row.beats(best)):
                best = row
        return best

    @property
    def is_out_of_time(self) -> bool:
        return self.clock() >= self._deadline

    # Rows

    def _try_reference(self, candidate: Candidate) -> bool:
        if self.rows and isinstance(self.rows[0].failure, _UnfitScriptError):
            return False
        row, start = Row(candidate), self.clock()
        try:
            row.measurement = self._measure_reference(candidate)
            row.losses, self.reference = REFERENCE, row
            self._limit = max(self.budget_seconds / 4, 2 * (self.clock() - start))
        except TrialError as error:
            row.failure = error
        self._add(row)
        return row.failure is None

    def _measure_reference(self, candidate: Candidate) -> Measurement:
        measurement = self._run(candidate)
        if (steps := len(measurement.losses)) < self.warmup_steps + self.timed_steps:
            if steps < LEAST_WARMUP + LEAST_TIMED:
                raise _UnfitScriptError(
                    f"the script trained for {steps} optimizer steps under a Trainer or Fabric, and tuning needs"
                    f" {LEAST_WARMUP + LEAST_TIMED}. Let it train for longer"
                )
            self.warmup_steps = max(LEAST_WARMUP, min(self.warmup_steps, steps // 2))
            self.timed_steps = steps - self.warmup_steps
            self.tell(f"The script ends after {steps} steps, so it runs again with a plan for that many.")
            measurement = self._run_whole(candidate)
        losses = [loss for step in measurement.losses for loss in step]
        if not losses:
            raise _UnfitScriptError("no loss had a backward pass, so there is nothing to compare")
        if not all(map(math.isfinite, losses)):
            raise TrialError("its loss is not finite")
        return measurement

    def _try(self, candidate: Candidate) -> None:
        row, refused = Row(candidate), self._reference_run().refused
        try:
            for name in [LAZY_MODE] * (candidate.mode == "lazy") + list(candidate.changes):
                if name in refused:
                    raise TrialError(f"not tried: {refused[name].partition('. ')[0]}")
            row.measurement = self._run_whole(candidate)
            row.losses = self._judge(row.measurement, has_dropout=True)
        except TrialError as error:
            row.failure = error
        self._add(row)

    def _add(self, row: Row) -> None:
        self.rows.append(row)
        self.tell(f"{row.candidate.name}: {self.describe(row)}")

    # Losses

    def _judge(self, measurement: Measurement, *, has_dropout: bool) -> str:
        reference = self._reference_run() if has_dropout else self._rerun(has_dropout=False, is_disturbed=False)
        if agreement.agree(measurement.losses, reference.losses, reference.precision):
            return AGREE
        disturbed = self._rerun(has_dropout=has_dropout, is_disturbed=True)
        is_noise = agreement.agree(measurement.losses, reference.losses, reference.precision, disturbed.losses)
        return WITHIN_NOISE if is_noise else DIFFER

    def _confirmed_best(self) -> Row | None:
        """Return the winner so far. Dropout's noise can hide a fault, so it must also agree without dropout."""
        while (best := self.best) is not None:
            if best.losses != WITHIN_NOISE or best.is_confirmed or "dropout" not in self._reference_run().parts:
                return best
            try:
                best.losses = self._judge(self._run_whole(best.candidate, has_dropout=False), has_dropout=False)
                best.is_confirmed = True
            except TrialError as error:
                if self.is_out_of_time:
                    return best
                best.losses, best.failure = "", TrialError(f"without dropout, {error}", error.output)
            self.tell(f"{best.candidate.name}: {self.describe(best)}")
        return None

    def _reference_run(self) -> Measurement:
        assert self.reference is not None and self.reference.measurement is not None
        return self.reference.measurement

    def _rerun(self, *, has_dropout: bool, is_disturbed: bool) -> Measurement:
        """Run the reference in another way, the first time that this is needed."""
        assert self.reference is not None
        key, candidate = (has_dropout, is_disturbed), self.reference.candidate
        if key not in self._reruns:
            try:
                self._reruns[key] = self._run_whole(candidate, has_dropout=has_dropout, is_disturbed=is_disturbed)
            except TrialError as error:
                self._reruns[key] = TrialError(f"not compared, since {candidate.name} had to run again: {error}")
        if isinstance(result := self._reruns[key], TrialError):
            raise result
        return result

    # Runs

    def _run_whole(self, candidate: Candidate, *, has_dropout: bool = True, is_disturbed: bool = False) -> Measurement:
        measurement = self._run(candidate, has_dropout, is_disturbed)
        if (steps := len(measurement.losses)) < self.warmup_steps + self.timed_steps:
            raise TrialError(f"it ended after {steps} steps")
        return measurement

    def _run(self, candidate: Candidate, has_dropout: bool = True, is_disturbed: bool = False) -> Measurement:
        if (left := self._deadline - self.clock()) <= 0:
            raise TrialError(f"not tried: {_NO_TIME}")
        how = " without dropout" * (not has_dropout) + " again, to see how much its losses vary" * is_disturbed
        seconds = min(left, self._limit)
        self.tell(f"Running {candidate.name}{how}, for at most {seconds:.0f} s of the {left:.0f} s that are left ...")
        steps = self.warmup_steps, self.timed_steps
        try:
            return self.measure(Trial(candidate.mode, candidate.switches, *steps, has_dropout, is_disturbed), seconds)
        except TrialError as error:
            raise TrialError(_NO_TIME, error.output) if self.is_out_of_time else error from None


class _UnfitScriptError(TrialError):
    """The script cannot be tuned in any mode."""
