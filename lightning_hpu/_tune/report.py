"""What a search found, for a terminal and for a program."""

import json
import textwrap
from dataclasses import dataclass, field
from typing import Any

from lightning_hpu._check.timing import Measurement
from lightning_hpu._core.bridge import MODE
from lightning_hpu._tune.candidates import PLAIN_EAGER
from lightning_hpu._tune.search import DIFFER, WITHIN_NOISE, Row, Search
from lightning_hpu.diagnostics.report import in_units

_EMULATED = (
    "No time was measured, since the cards are emulated. The candidates are ranked by their counts of launches, which"
    " leave out how long the card works and the Python that HPU graphs save. Run `tune` again on a card."
)
_LEFT_ALONE = (
    '`use_fused_adam`, `autocast_policy="vendor"` and `non_blocking_data_copy` stay as they are: a few steps cannot'
    " show that they are safe. To have one in every candidate, set it in a file given as `--gaudi-config`."
)
_LONGEST_REASON = 200


def describe(row: Row) -> str:
    """Put a row into one line."""
    if row.measurement is None or row.failure:
        return _verdict(row)
    unit = " launches" * row.measurement.is_emulated
    return f"{_step(row)}{unit} a step; " + ("the reference" if row.losses == "reference" else f"losses {row.losses}")


@dataclass
class Report:
    """The rows of a search, and what was done with its winner."""

    search: Search
    notes: list[str] = field(default_factory=list)
    file: str | None = None
    command: str | None = None

    @property
    def _measurements(self) -> list[Measurement]:
        return [row.measurement for row in self.search.rows if row.measurement]

    @property
    def is_emulated(self) -> bool:
        return any(measurement.is_emulated for measurement in self._measurements)

    @property
    def config(self) -> dict[str, Any] | None:
        """The winner's fields of `GaudiConfig`, where they are not the defaults."""
        best = self.search.best
        return best.measurement.config if best and best.measurement else None

    def to_json(self) -> str:
        best = self.search.best
        values = {
            "emulated": self.is_emulated,
            "candidates": [_entry(row) for row in self.search.rows],
            "winner": best and best.candidate.name,
            "mode": best and best.candidate.mode,
            "config": self.config,
            "file": self.file,
            "command": self.command,
            "notes": self._all_notes(),
        }
        return json.dumps(values, indent=2)

    def __str__(self) -> str:
        notes = [textwrap.fill(f"Note: {note}", 110, subsequent_indent="  ") for note in self._all_notes()]
        lines = [*self._table(), "", *notes, *[""] * bool(notes), self._choice()]
        if self.command:
            lines += [f"The config is in {self.file}. Run:", "", f"  {self.command}"]
        elif best := self.search.best:
            lines.append(
                f"No file was written. Its mode is {best.candidate.mode}, its config {json.dumps(self.config)}"
            )
        return "\n".join(lines)

    def _table(self) -> list[str]:
        costs = ["warm-up launches", "launches a step"] if self.is_emulated else ["warm-up", "step"]
        table = [["candidate", *costs, "peak memory", "losses"]]
        for row in self.search.rows:
            cells = ["-"] * 3
            if (measurement := row.measurement) is not None:
                warmup = f"{measurement.warmup_cost:,.0f}" if self.is_emulated else f"{measurement.warmup_cost:.1f} s"
                cells = [warmup, _step(row), in_units(measurement.peak_memory_bytes)]
            table.append([row.candidate.name, *cells, _verdict(row)])
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        return ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]

    def _choice(self) -> str:
        best, reference = self.search.best, self.search.reference
        if best is None or reference is None:
            return "Nothing was chosen."
        if best is reference:
            return f"Chosen: {best.candidate.name}. No candidate that agrees was better by more than the spread."
        name = reference.candidate.name
        if self.is_emulated:
            return (
                f"Chosen: {best.candidate.name}, with {best.cost:,.0f} launches where {name} has {reference.cost:,.0f}."
            )
        return f"Chosen: {best.candidate.name}, {reference.cost / best.cost:.2f} times as fast as {name}."

    def _all_notes(self) -> list[str]:
        search, measurements = self.search, self._measurements
        notes = [_EMULATED] * self.is_emulated + [note for one in measurements for note in one.notes] + self.notes
        if search.is_out_of_time:
            notes.append(f"The budget of {search.budget_seconds:g} s ran out. Give more with `--budget`.")
        if (best := search.best) is None or search.reference is None:
            return list(dict.fromkeys(notes))
        if search.reference.candidate != PLAIN_EAGER:
            notes.append("Plain eager failed, so the losses were compared with those of plain lazy mode.")
        if unsteady := [row.candidate.name for row in search.rows if row.measurement and not row.is_steady]:
            notes.append(
                f"Graphs were still compiled after the warm-up of: {'; '.join(unsteady)}. Raise `--warmup`, or find the"
                " changing shape with `lightning-hpu check`."
            )
        if best.losses == WITHIN_NOISE:
            notes.append(
                "The winner's losses agree only as well as two runs with other random numbers and roundings do. A"
                " smaller fault would not show."
            )
        if best.candidate.changes.get("use_hpu_graphs"):
            notes.append(
                "HPU graphs skip your modules' Python. A number that changes later in the run, as a scheduled"
                " temperature does, must be an argument, a buffer or an attribute of its module."
            )
        if any(one.has_own_config for one in measurements):
            notes.append("The script passes its own `gaudi_config`, which overrules the file. Remove that argument.")
        if any(one.own_mode not in (None, best.candidate.mode) for one in measurements):
            notes.append(f"The script sets {MODE} to the other mode than the winner's. Remove that line.")
        return list(dict.fromkeys([*notes, _LEFT_ALONE]))


def _step(row: Row) -> str:
    assert row.measurement is not None
    if row.measurement.is_emulated:
        return f"{round(row.cost, 1):,g}" + f" +- {row.spread:.1f}" * bool(row.spread)
    return f"{row.cost * 1e3:,.2f} +- {row.spread * 1e3:,.2f} ms"


def _verdict(row: Row) -> str:
    if row.failure is None:
        return "DIFFER" if row.losses == DIFFER else row.losses
    reason = str(row.failure)[:_LONGEST_REASON]
    return reason if reason.startswith("not ") else f"FAILED: {reason}"


def _entry(row: Row) -> dict[str, Any]:
    candidate, measurement = row.candidate, row.measurement
    entry: dict[str, Any] = {"name": candidate.name, "mode": candidate.mode, "switches": candidate.changes}
    entry |= {"losses": row.losses or None, "failure": row.failure and str(row.failure)}
    if measurement is None:
        return entry
    unit = "launches" if measurement.is_emulated else "seconds"
    costs = {f"warmup_{unit}": measurement.warmup_cost, f"step_{unit}": row.cost, f"spread_{unit}": row.spread}
    return entry | costs | {"peak_memory_bytes": measurement.peak_memory_bytes}
