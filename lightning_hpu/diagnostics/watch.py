"""Watches the steps of one run, under the Trainer or Fabric, and adds what it finds to a report."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

from torch import Tensor

from lightning_hpu._core import bridge
from lightning_hpu._core.kernels import attention
from lightning_hpu.diagnostics.analysis import Analysis
from lightning_hpu.diagnostics.report import Report, in_units
from lightning_hpu.diagnostics.source_lines import Locator, Place

_FEWEST_STEPS = 5
_LEAK_BYTES = 2**20


class Watch:
    def __init__(self, strategy: Any, locator: Locator) -> None:
        self._strategy, self._locator = strategy, locator
        self._analyses: dict[str, Analysis] = {}
        self._memory: list[int] = []
        self._attention_calls = attention.calls.copy()

    def steps(self, stage: str) -> int:
        return self._analyses[stage].steps if stage in self._analyses else 0

    @property
    def has_steps(self) -> bool:
        return bool(self._analyses)

    @property
    def operators(self) -> set[str]:
        return {name for analysis in self._analyses.values() for name in analysis.values.operators}

    @contextmanager
    def step(
        self, stage: str, inputs: dict[str, Tensor], source: Callable[[], Place], *, starts_turn: bool = True
    ) -> Iterator[None]:
        """`source` gives the line that makes the batches, as well as it is known."""
        runtime, training = self._strategy.runtime, stage == "training"
        if stage not in self._analyses:
            is_graphable = "use_hpu_graphs" not in self._strategy.parallelism.refused
            options = {"training": training, "graphable": is_graphable, "compiled": runtime.config.torch_compile}
            self._analyses[stage] = Analysis(self._locator, source(), **options)
        if training:
            self._memory.append(bridge.hpu().memory_allocated())
        with runtime.paused(), self._analyses[stage].step(inputs, starts_turn=starts_turn):
            yield

    def conclude(self, report: Report) -> None:
        report.mode = "lazy" if bridge.is_lazy() else "eager"
        report.peak_memory_bytes = max(report.peak_memory_bytes, bridge.hpu().max_memory_allocated())
        for stage, analysis in self._analyses.items():
            report.steps[stage] = report.steps.get(stage, 0) + analysis.steps
            for finding in analysis.findings():
                report.add(finding)
            if few := analysis.few_shapes():
                report.note(f"In {stage}, {few}")
        if max(analysis.steps for analysis in self._analyses.values()) < _FEWEST_STEPS:
            report.note(f"A run of fewer than {_FEWEST_STEPS} steps is too short to show recompilations.")
        growth = [after - before for before, after in pairwise(self._memory[1:])]
        if len(growth) >= _FEWEST_STEPS and min(growth) >= _LEAK_BYTES:
            report.note(f"Memory grew by {in_units(min(growth))} or more in every step, so the peak will rise.")
        for reason in (attention.calls - self._attention_calls).keys() - {attention.FUSED}:
            report.note(f"Some attention runs without the fused kernel, because {reason}.")
        self._analyses = {}
