"""`check`: runs a script for some steps, on one rank or on two, and reports what it finds."""

import importlib
import os
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from lightning_hpu._check.device_repair import DeviceRepair
from lightning_hpu._check.ranks import RankComparison
from lightning_hpu._check.script_runner import ScriptRunner, Stop, load_cards
from lightning_hpu._check.short_runs import ShortRuns, validate_and_stop
from lightning_hpu._core import bridge, default_compile
from lightning_hpu._core.batches import named_tensors
from lightning_hpu._core.patching import replace
from lightning_hpu._core.runtime import Graphs
from lightning_hpu.diagnostics import errors
from lightning_hpu.diagnostics.report import Finding, Report, in_units
from lightning_hpu.diagnostics.source_lines import Locator
from lightning_hpu.diagnostics.watch import Watch
from lightning_hpu.pytorch.callbacks.check import conclude

_EVALUATION_LIMITS = ("limit_val_batches", "limit_test_batches", "limit_predict_batches")
_BACKENDS = ("hpu_backend", "eager", "aot_eager")


class Checking:
    """Runs the script and gathers the report. It is the `Observer` of the script's runs."""

    graphs: Graphs | None = None  # they are paused only while a step is watched

    def __init__(self, runner: ScriptRunner, steps: int) -> None:
        self._runner, self._steps = runner, steps

    def run(self) -> Report | None:
        """None if the script asks for several cards, and this is not one of two ranks."""
        runner, self._report = self._runner, Report()
        self._has_peer, self._needs_peer = os.environ.get("WORLD_SIZE") == "2", False
        self._watch: Watch | None = None
        self._ranks = RankComparison(runner, self._report)
        repair = DeviceRepair(self._add_finding)
        repair.replace_cuda_calls()
        replace(torch, "compile", self._compile)
        error = runner.run(self._load_bridge, repair, ShortRuns(runner, self))
        if self._needs_peer:
            return None
        has_failed = error is not None and not isinstance(error, Stop)
        if error and has_failed and not self._ranks.has_parted:
            if isinstance(error, Exception):
                traceback.print_exception(error)
            self._report.add(errors.finding_for(error, runner.locator.raiser(error) or runner.start))
        self._ranks.finish(has_failed=has_failed)
        if self._watch is not None:
            conclude(self._watch, self._report)
        if self._report.emulated and not any(self._report.fits.values()):
            message = f"The peak of {in_units(self._report.peak_memory_bytes)} is more than any card has."
            self._report.add(Finding.at(runner.start, "memory", message))
        return self._report

    def _load_bridge(self) -> None:
        self._asked_cards = load_cards()
        self._ranks.install()

    def _compile(self, stock: Callable[..., Any], model: Any = None, **options: Any) -> Any:
        backend, origin = options.get("backend", "inductor"), self._runner.locator.caller()
        if origin is None or origin.through or not isinstance(backend, str):
            return stock(model, **options)
        if options.get("backend") is None and default_compile.is_for_the_card():
            return stock(model, **options)
        if backend in _BACKENDS and not (backend == "hpu_backend" and bridge.is_lazy()):
            return stock(model, **options)
        where = "in lazy mode" if backend == "hpu_backend" else "on a card"
        cure = 'In eager mode, pass `backend="hpu_backend"`, or use the switch `torch_compile` in its place.'
        self._add_finding("unsupported", f"`torch.compile` has no backend {backend!r} {where}.", cure)
        return (lambda function: function) if model is None else model

    def _add_finding(self, kind: str, message: str, cure: str = "", *, is_fatal: bool = True) -> None:
        self._report.add(Finding.at(self._runner.here(), kind, message, cure, is_fatal=is_fatal))

    # As an `Observer`

    def place(self, devices: int | None, nodes: int) -> tuple[int, int]:
        if (devices or self._asked_cards or 1) * nodes == 1:
            return 1, 1
        if bridge.card_count() < 2:
            self._report.note("This host has one card, so one rank was checked, and no collective.")
            return 1, 1
        if not self._has_peer:
            self._needs_peer = True
            raise Stop
        self._report.note("Two ranks were checked. For the memory on more cards, use `lightning-hpu estimate`.")
        return 2, 1

    def replaced(self, kind: str, message: str, cure: str) -> None:
        if kind:
            self._add_finding(kind, message, cure)
        else:
            self._report.note(message)

    def attach(self, trainer: Any, adapter: Any) -> None:
        for name in _EVALUATION_LIMITS:
            limit = getattr(trainer, name)
            setattr(trainer, name, min(limit, self._steps) if isinstance(limit, int) or not limit else self._steps)
        callbacks = importlib.import_module(f"{adapter.__name__}.callbacks")
        check = type("StoppingCheck", (_Stopping, callbacks.GaudiCheck), {})(self._steps)
        check.report = self._report
        trainer.callbacks.insert(0, check)

    @contextmanager
    def fabric_step(self, stage: str, module: Any, strategy: Any, inputs: Any) -> Iterator[None]:
        self._watch = self._watch or Watch(strategy, Locator(module.module))
        if self._watch.steps(stage) < self._steps:
            with self._watch.step(stage, dict(named_tensors(inputs, "inputs")), self._runner.here):
                yield
        elif stage == "training":
            raise Stop
        else:
            yield


class _Stopping:
    """Goes before `GaudiCheck` in the list of bases."""

    _watch: Watch
    _limit: Callable[[Any, str], int]

    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        if self._watch.steps("training") >= self._limit(trainer, "training"):
            validate_and_stop(trainer)

    def _note_error(self, finding: Finding) -> None:
        """The script may catch it."""

    def _announce(self, trainer: Any) -> None:
        """The command prints the report, once."""
