"""Runs every cell of the two tables in docs/features.md.

The reference runs on one CPU in float32: stock Lightning for the Trainer's table, and plain PyTorch for Fabric's.
"""

import functools
import itertools
import logging
import os
import re
import traceback
import warnings
from pathlib import Path

import pytest
import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import callbacks

from tests.conformance import fabric_features, trainer_features
from tests.conformance.fabric_bench import FabricBench
from tests.conformance.trainer_bench import TrainerBench
from tests.processes import ROOT, fork_ranks

STRATEGIES = {
    "One card": "hpu_single",
    "Fast DDP": "hpu_fast_ddp",
    "DDP": "hpu_ddp",
    **{f"ZeRO {stage}": f"hpu_deepspeed_stage_{stage}" for stage in (1, 2, 3)},
    "FSDP": "hpu_fsdp",
}
FABRICS_REFUSAL = "requires you to call `fabric.backward(loss)`"
TOLERANCES = {"32-true": 1e-4, "bf16-mixed": 0.05, "16-mixed": 0.02, "fp8": 0.2}  # of the norm of what is compared


ADAPTERS = {"Trainer": (TrainerBench, trainer_features.FEATURES), "Fabric": (FabricBench, fabric_features.FEATURES)}


@functools.cache
def table(adapter):
    """Read the cells under the adapter's heading, by feature and strategy."""
    sections = (ROOT / "docs" / "features.md").read_text().split("\n## ")
    (lines,) = [section.splitlines() for section in sections if section.startswith(f"{adapter}\n")]
    header, *rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in lines if line.startswith("| ")]
    return {row[0]: {STRATEGIES[name]: cell for name, cell in zip(header[1:], row[1:], strict=True)} for row in rows}


def run_features(adapter, *setting):
    """Return each feature's outcome: its results, a string for a refusal, or a list of lines for any other error."""
    make_bench, features = ADAPTERS[adapter]
    bench = make_bench(*setting)
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    os.makedirs(folder := f"{bench.accelerator}", exist_ok=True)
    os.chdir(folder)
    outcomes = {}
    for name, function in features.items():
        if re.search(os.environ.get("FEATURES", ""), name):  # to try some alone
            try:
                outcomes[name] = function(bench)
            except Exception as error:
                is_refusal = isinstance(error, MisconfigurationException) or FABRICS_REFUSAL in str(error)
                outcomes[name] = str(error) if is_refusal else traceback.format_exc(limit=-6).splitlines()
    return outcomes


@functools.cache
def reference(adapter):
    return fork_ranks(lambda: run_features(adapter, "cpu", "auto", "32-true", 1), cards=0)[0]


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


def faults(adapter, name, outcome, strategy, precision):
    row = table(adapter)[name]
    cell = row[strategy]
    is_refused = cell == "refused" or f"`{precision}`" in cell
    if isinstance(outcome, list):
        yield "\n".join(outcome)
    elif isinstance(outcome, str):
        if not is_refused:
            yield f"is refused: {outcome}"
        remedies = [other for other in STRATEGIES.values() if f'"{other}"' in outcome]
        if cell == "refused" and (not remedies or any(row.get(other, "refused") == "refused" for other in remedies)):
            yield f"names no strategy that works: {outcome}"
    elif is_refused:
        yield "is not refused"
    else:
        yield from differences(outcome, reference(adapter)[name], TOLERANCES[precision])


def cases():
    for adapter in ADAPTERS:
        strategies = next(iter(table(adapter).values()))
        for strategy, precision, lazy in itertools.product(strategies, TOLERANCES, (False, True)):
            if strategy != "hpu_fsdp" or not (lazy or precision == "16-mixed"):  # FSDP refuses these
                marks = [pytest.mark.slow] if lazy or precision != "32-true" else []
                name = f"{adapter}-{strategy}-{precision}-{'lazy' if lazy else 'eager'}"
                yield pytest.param(adapter, strategy, precision, lazy, marks=marks, id=name)


@pytest.mark.parametrize(("adapter", "strategy", "precision", "is_lazy"), list(cases()))
def test_each_cell_gives_the_references_result_or_a_refusal(adapter, strategy, precision, is_lazy):
    ranks = 1 if strategy == "hpu_single" else 2
    found = {}
    for outcomes in fork_ranks(
        lambda: run_features(adapter, "hpu", strategy, precision, ranks), ranks=ranks, lazy=is_lazy
    ):
        for name, outcome in outcomes.items():
            found |= {f"{name}: {fault}": None for fault in faults(adapter, name, outcome, strategy, precision)}
    if found:
        pytest.fail("\n".join(found), pytrace=False)


def test_the_tables_have_every_feature_and_every_callback_of_lightning():
    for adapter, (_, features) in ADAPTERS.items():
        assert list(table(adapter)) == list(features)
    source = Path(trainer_features.__file__).read_text()
    bases = {"Callback", "Checkpoint", "ProgressBar"}
    assert [name for name in callbacks.__all__ if name not in bases and name not in source] == []
