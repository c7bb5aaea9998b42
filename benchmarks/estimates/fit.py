"""Fits the constants of `diagnostics/timing.py`, and prints the errors on models that the fit has not seen."""

import argparse
import json
from collections.abc import Sequence
from dataclasses import astuple, replace
from functools import cache
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from lightning_hpu.diagnostics import timing
from lightning_hpu.diagnostics.cards import CARDS
from lightning_hpu.diagnostics.work import Work, of_collective

from .architectures import CONFIGS
from .counting import estimate
from .published import Row, read, rows

_COUNTS = Path(__file__).with_name("counts.json")
_START = timing.Fit(0.6, 0.75, 0.5, 3e-5, 3e-5)
# No row of Gaudi 3 settles its share of the peak, which would drift to 100%. So it is held to what Gaudi 2 reaches.
_MOST = timing.Fit(0.85, 1, 1, 1e-3, 1e-3)
_HOST_STARTS = (1e-5, 3e-5, 6e-5)  # a row is bound by the host or by the card, so the loss has several minima
Case = tuple[Row, Work]


@cache
def _count(row: Row) -> Work:
    number, script = [_setting(other) for other in rows()].index(row), f"{__package__}.published"
    if row.task.startswith("train"):
        return estimate(script, number).work
    first, later = (estimate(script, number, which).work for which in ("first", "later"))
    work = first + later * (row.output - 1)
    if row.cards == 1:
        return work
    config = CONFIGS[row.model]
    if config.model_type == "bloom":  # its configuration cannot describe one card's share
        work = replace(work * (1 / row.cards), operators=work.operators)
    size = 2 * row.batch * config.hidden_size
    sums = of_collective("allreduce", size * row.length, row.cards) + of_collective("allreduce", size, row.cards) * (
        row.output - 1
    )
    return work + sums * (2 * config.num_hidden_layers)


def _setting(row: Row) -> Row:
    return row._replace(origin="", card="", throughput=0)


@cache
def _work() -> dict[Row, Work]:
    counts = json.loads(_COUNTS.read_text(encoding="utf-8"))
    return {row: Work(*values) for row, values in zip(rows(), counts, strict=True)}


def cases() -> list[Case]:
    """Return the rows that the fit may see."""
    return [(row, _work()[row]) for row in read("published.csv")]


def _seconds(case: Case, fit: timing.Fit) -> float:
    row, work = case
    return timing.total(timing.seconds_by_part(work, CARDS[row.card], fit, is_replayed=bool(row.hpu_graphs)))


def _images(row: Row) -> int:
    return row.batch * (row.task == "train/image-classification")


def fitted(known: Sequence[Case], card: str) -> timing.Fit:
    """Least squares on logarithms. A few short or early runs are far off, so the loss is a robust one."""
    chosen = [case for case in known if case[0].card == card and not _images(case[0])]

    def errors(logs: np.ndarray) -> np.ndarray:
        ratios = [_seconds(case, timing.Fit(*np.exp(logs))) / case[0].seconds for case in chosen]
        return np.concatenate([np.log(ratios), 0.1 * (logs - np.log(_START))])  # holds what no row decides

    bounds = np.log(_MOST) - 7, np.log(_MOST)
    starts = (np.log(_START._replace(host_seconds=seconds)) for seconds in _HOST_STARTS)
    minima = [least_squares(errors, start, bounds=bounds, loss="cauchy", f_scale=0.15) for start in starts]
    return timing.Fit(*np.exp(min(minima, key=lambda found: found.cost).x))


def held_out() -> list[tuple[Row, float]]:
    """Return each held-out row's time, by the constants that `estimate` uses."""
    return [(row, _seconds((row, _work()[row]), timing.FITS[row.card])) for row in read("held_out.csv")]


@cache
def left_out() -> list[tuple[Row, float]]:
    """Each row's time, by a fit to the other models alone."""
    known = cases()

    @cache
    def without(model: str, card: str) -> timing.Fit:
        config = CONFIGS.get(model, model)
        return fitted([case for case in known if CONFIGS.get(case[0].model, case[0].model) is not config], card)

    return [(row, _seconds((row, work), without(row.model, row.card))) for row, work in known]


def is_in_range(row: Row, seconds: float) -> bool:
    low, high = timing.likely_range(seconds, _work()[row], _images(row))
    return low <= row.seconds <= high


def error_table() -> str:
    groups: dict[str, list[tuple[Row, float]]] = {}
    for row, seconds in left_out():
        kind = "images" if "image" in row.task else f"text, {'training' if 'train' in row.task else 'generation'}"
        groups.setdefault(f"{CARDS[row.card].name}, {kind}", []).append((row, seconds))
    groups = {**dict(sorted(groups.items())), "All of these": [pair for pairs in groups.values() for pair in pairs]}
    for row, seconds in held_out():
        groups.setdefault(f"Held out: {CARDS[row.card].name}", []).append((row, seconds))
    lines = ["| Rows | Count | Within 25% | Within the range | Estimated over published rate |", "|---" * 5 + "|"]
    for name, pairs in groups.items():
        rates = np.array([row.seconds / seconds for row, seconds in pairs])
        counts = len(pairs), sum(abs(1 / rates - 1) <= 0.25), sum(is_in_range(*pair) for pair in pairs)
        spread = f"{rates.min():.2f} to {rates.max():.2f}, median {np.median(rates):.2f}"
        lines.append(f"| {name} | {' | '.join(map(str, counts))} | {spread} |")
    return "\n".join(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recount", action="store_true", help="count each row's work again, which takes some minutes")
    if parser.parse_args().recount:
        counted = [json.dumps([float(f"{x:.5g}") for x in astuple(_count(_setting(row)))]) for row in rows()]
        _COUNTS.write_text("[\n" + ",\n".join(counted) + "\n]\n", encoding="utf-8")
    for name in timing.FITS:
        print(f'"{name}": Fit({", ".join(f"{value:.3g}" for value in fitted(cases(), name))}),')
    print(error_table())
