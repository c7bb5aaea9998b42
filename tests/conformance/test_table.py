"""Runs every cell of the table in docs/features.md. The reference is stock Lightning on one CPU, in float32."""

import functools
import os
import re
import traceback
import warnings
from pathlib import Path

import lightning
import pytest
import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import callbacks

from tests.conformance import features
from tests.conformance.bench import Bench
from tests.conformance.features import FEATURES
from tests.processes import ROOT, fork_ranks

STRATEGIES = {
    "One card": "hpu_single",
    "Fast DDP": "hpu_fast_ddp",
    "DDP": "hpu_ddp",
    **{f"ZeRO {stage}": f"hpu_deepspeed_stage_{stage}" for stage in (1, 2, 3)},
    "FSDP": "hpu_fsdp",
}
TOLERANCES = {"32-true": 1e-4, "bf16-mixed": 0.05, "16-mixed": 0.02, "fp8": 0.2}  # of the norm of what is compared


def read_table():
    lines = [line for line in (ROOT / "docs" / "features.md").read_text().splitlines() if line.startswith("| ")]
    header, *rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in lines]
    rows = [row for row in rows if len(row) == len(header)]
    return {row[0]: {STRATEGIES[name]: cell for name, cell in zip(header[1:], row[1:], strict=True)} for row in rows}


TABLE = read_table()


def run_features(bench):
    """A refusal is a string, and any other error a list of lines."""
    warnings.simplefilter("ignore")
    os.makedirs(folder := f"{bench.accelerator}", exist_ok=True)
    os.chdir(folder)
    outcomes = {}
    for name, function in FEATURES.items():
        if re.search(os.environ.get("FEATURES", ""), name):  # to try some alone
            try:
                outcomes[name] = function(bench)
            except MisconfigurationException as error:
                outcomes[name] = str(error)
            except Exception:
                outcomes[name] = traceback.format_exc(limit=-6).splitlines()
    return outcomes


@functools.cache
def reference():
    return fork_ranks(lambda: run_features(Bench("cpu", "auto", "32-true", 1)), cards=0)[0]


def differences(actual, expected, tolerance):
    if actual.keys() != expected.keys():
        yield f"has {list(actual)}, not {list(expected)}"
        return
    for name, value in expected.items():
        if isinstance(value, torch.Tensor):
            error = (actual[name].float().cpu() - value).norm() / value.norm()
            if not error <= tolerance:
                yield f"{name} is off by {error:.2%}"
        elif actual[name] != value:
            yield f"{name} is {actual[name]}, not {value}"


def fails_in_an_old_library(name, strategy):
    """As docs/features.md says under "With the oldest versions"."""
    if strategy == "hpu_fsdp" and torch.__version__.startswith("2.9."):
        return name.startswith("`BaseFinetuning`")
    return strategy == "hpu_deepspeed_stage_3" and lightning.__version__.startswith("2.5.") and "summaries" in name


def faults(name, outcome, strategy, precision):
    cell = TABLE[name][strategy]
    is_refused = cell == "refused" or f"`{precision}`" in cell
    if isinstance(outcome, list):
        if not fails_in_an_old_library(name, strategy):
            yield "\n".join(outcome)
    elif isinstance(outcome, str):
        if not is_refused:
            yield f"is refused: {outcome}"
        remedies = [other for other in STRATEGIES.values() if f'"{other}"' in outcome]
        if cell == "refused" and (not remedies or any(TABLE[name][other] == "refused" for other in remedies)):
            yield f"names no strategy that works: {outcome}"
    elif is_refused:
        yield "is not refused"
    else:
        yield from differences(outcome, reference()[name], TOLERANCES[precision])


def cases():
    for strategy in STRATEGIES.values():
        for precision in TOLERANCES:
            for lazy in (False, True):
                if strategy != "hpu_fsdp" or not (lazy or precision == "16-mixed"):  # the Trainer refuses these
                    marks = [pytest.mark.slow] if lazy or precision != "32-true" else []
                    mode = "lazy" if lazy else "eager"
                    yield pytest.param(strategy, precision, lazy, marks=marks, id=f"{strategy}-{precision}-{mode}")


@pytest.mark.parametrize(("strategy", "precision", "is_lazy"), list(cases()))
def test_each_cell_gives_the_references_result_or_a_refusal(strategy, precision, is_lazy):
    bench = Bench("hpu", strategy, precision, 1 if strategy == "hpu_single" else 2)
    found = {}
    for outcomes in fork_ranks(lambda: run_features(bench), ranks=bench.ranks, lazy=is_lazy):
        for name, outcome in outcomes.items():
            found |= {f"{name}: {fault}": None for fault in faults(name, outcome, strategy, precision)}
    if found:
        pytest.fail("\n".join(found), pytrace=False)


def test_the_table_has_every_feature_and_every_callback_of_lightning():
    assert list(TABLE) == list(FEATURES)
    source = Path(features.__file__).read_text()
    bases = {"Callback", "Checkpoint", "ProgressBar"}
    assert [name for name in callbacks.__all__ if name not in bases and name not in source] == []
