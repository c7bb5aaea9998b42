"""Runs every cell of the two tables in docs/features.md.

The reference runs on one CPU in float32: stock Lightning for the Trainer's table, and plain PyTorch for Fabric's.
"""

import functools
import gc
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
from tests.conformance.bench import TENSOR_PARALLEL
from tests.conformance.fabric_bench import FabricBench
from tests.conformance.trainer_bench import TrainerBench
from tests.processes import ROOT, fork_ranks

STRATEGIES = {
    "One card": "hpu_single",
    "Fast DDP": "hpu_fast_ddp",
    "DDP": "hpu_ddp",
    **{f"ZeRO {stage}": f"hpu_deepspeed_stage_{stage}" for stage in (1, 2, 3)},
    "FSDP": "hpu_fsdp",
    "TP": TENSOR_PARALLEL,
}
EAGER_ONLY = ("hpu_fsdp", TENSOR_PARALLEL)
NOT_OFFERED = [("hpu_fsdp", "16-mixed"), (TENSOR_PARALLEL, "16-mixed"), (TENSOR_PARALLEL, "fp8")]
FABRICS_REFUSAL = "requires you to call `fabric.backward(loss)`"
TOLERANCES = {"32-true": 1e-4, "bf16-mixed": 0.05, "16-mixed": 0.02, "fp8": 0.2}  # of the norm of what is compared


ADAPTERS = {"Trainer": (TrainerBench, trainer_features.FEATURES), "Fabric": (FabricBench, fabric_features.FEATURES)}


@functools.cache
def table(adapter):
    """Read the cells under the adapter's heading, by feature and strategy. A listed feature works under all."""
    sections = (ROOT / "docs" / "features.md").read_text().split("\n## ")
    (lines,) = [section.splitlines() for section in sections if section.startswith(f"{adapter}\n")]
    header, *rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in lines if line.startswith("| ")]
    rows += [[line[2:]] + ["yes"] * len(header[1:]) for line in lines if line.startswith("- ")]
    found = {}
    for label, *cells in rows:
        name, _, precisions = label.partition(" (not in ")
        cells = [f"yes, but not in {precisions}" if precisions and cell == "yes" else cell for cell in cells]
        found[name] = dict(zip(map(STRATEGIES.get, header[1:]), cells, strict=True))
    return found


def run_feature(function, bench):
    """Return a feature's results, a string for a refusal, or a list of lines for any other error."""
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    # DeepSpeed collects garbage after each run, and would walk all that earlier features have imported and traced.
    gc.collect()
    gc.freeze()
    try:
        return function(bench)
    except Exception as error:
        is_refusal = isinstance(error, MisconfigurationException) or FABRICS_REFUSAL in str(error)
        return str(error) if is_refusal else traceback.format_exc(limit=-6).splitlines()


def run_features(adapter, pattern, accelerator, strategies, precision, ranks):
    """Return the outcome of each feature whose name matches, by strategy and name."""
    make_bench, features = ADAPTERS[adapter]
    start, outcomes = Path.cwd(), {}
    for strategy in strategies:
        (start / strategy).mkdir(exist_ok=True)
        os.chdir(start / strategy)
        bench = make_bench(accelerator, strategy, precision, ranks)
        for name in filter(re.compile(pattern).search, features):
            outcomes[strategy, name] = run_feature(features[name], bench)
    return outcomes


@functools.cache
def reference(adapter, pattern):
    (outcomes,) = fork_ranks(lambda: run_features(adapter, pattern, "cpu", ["auto"], "32-true", 1), cards=0)
    return {name: outcome for (_, name), outcome in outcomes.items()}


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


def faults(row, strategy, precision, outcome, expected):
    cell = row[strategy]
    is_refused = cell == "refused" or f"`{precision}`" in cell
    if outcome == {} and expected == {}:  # this release of Lightning lacks the feature
        return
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
        yield from differences(outcome, expected, TOLERANCES[precision])


def check(adapter, pattern, strategies, precision, is_lazy):
    """Run the matching rows under the strategies, all in one job, and fail with every cell that does not hold."""
    ranks, found = 1 if strategies == ["hpu_single"] else 2, {}
    job = functools.partial(run_features, adapter, pattern, "hpu", strategies, precision, ranks)
    for outcomes in fork_ranks(job, ranks=ranks, lazy=is_lazy):
        assert outcomes, f"No feature matches {pattern}."
        for (strategy, name), outcome in outcomes.items():
            for fault in faults(table(adapter)[name], strategy, precision, outcome, reference(adapter, pattern)[name]):
                found[f"{name} [{strategy}]: {fault}"] = None
    if found:
        pytest.fail("\n".join(found), pytrace=False)


def strategies_of(adapter, is_lazy):
    return [strategy for strategy in next(iter(table(adapter).values())) if not (is_lazy and strategy in EAGER_ONLY)]


def marks(strategy, precision, is_lazy):
    """Leave float32 in eager mode to `make test`, and give CI each other precision in one mode."""
    if precision == "32-true" and not is_lazy:
        return []
    if strategy == TENSOR_PARALLEL:  # it has tests of its own in `bf16-mixed`
        return [pytest.mark.slow, pytest.mark.exhaustive]
    is_lazy_in_ci = precision in ("16-mixed", "fp8") and strategy not in EAGER_ONLY
    return [pytest.mark.slow] if is_lazy == is_lazy_in_ci else [pytest.mark.slow, pytest.mark.exhaustive]


def cases():
    for adapter, precision, is_lazy in itertools.product(ADAPTERS, TOLERANCES, (False, True)):
        for strategy in strategies_of(adapter, is_lazy):
            if (strategy, precision) not in NOT_OFFERED:
                name = f"{adapter}-{strategy}-{precision}-{'lazy' if is_lazy else 'eager'}"
                yield pytest.param(
                    adapter, strategy, precision, is_lazy, marks=marks(strategy, precision, is_lazy), id=name
                )


@pytest.mark.parametrize(("adapter", "strategy", "precision", "is_lazy"), list(cases()))
def test_each_cell_gives_the_references_result_or_a_refusal(adapter, strategy, precision, is_lazy):
    """The variable `FEATURES`, a regular expression, picks rows by their names."""
    check(adapter, os.environ.get("FEATURES", ""), [strategy], precision, is_lazy)


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_every_strategy_accumulates_clips_and_resumes(adapter, lazy):
    single, *parallel = strategies_of(adapter, lazy)
    for strategies in ([single], parallel):
        check(adapter, "Gradient accumulation|by norm and by value|[Rr]esum", strategies, "32-true", lazy)


def test_the_tables_have_every_feature_and_every_callback_of_lightning():
    for adapter, (_, features) in ADAPTERS.items():
        assert sorted(table(adapter)) == sorted(features)
    source = Path(trainer_features.__file__).read_text()
    bases = {"Callback", "Checkpoint", "ProgressBar"}
    assert [name for name in callbacks.__all__ if name not in bases and name not in source] == []
