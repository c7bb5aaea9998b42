"""`check`: runs a script for some steps, on one rank or on two, and reports what it finds."""

import dataclasses
import importlib
import os
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from lightning_hpu._check import _internals
from lightning_hpu._check.device_repair import DeviceRepair
from lightning_hpu._check.ranks import RankComparison
from lightning_hpu._check.script_runner import ScriptRunner, Stop, load_cards
from lightning_hpu._check.short_runs import ShortRuns, validate_and_stop
from lightning_hpu._core import bridge, default_compile
from lightning_hpu._core.batches import named_tensors
from lightning_hpu._core.patching import replace
from lightning_hpu._core.runtime import Graphs
from lightning_hpu.diagnostics import errors
from lightning_hpu.diagnostics.report import Finding, Report, in_units, shortened
from lightning_hpu.diagnostics.source_lines import Locator, Place
from lightning_hpu.diagnostics.watch import Watch
from lightning_hpu.pytorch.callbacks.check import conclude

_EVALUATION_LIMITS = ("limit_val_batches", "limit_test_batches", "limit_predict_batches")
_BACKENDS = ("hpu_backend", "eager", "aot_eager")
_STEPS_IN_A_BATCH = 8  # at most: a hand-written loop may update several times before it turns to its loader
_AFTER_SHORTENING = (
    "`check` had cut the training short, which may be the cause. If the line needs no more training than it got, fix"
    " it: nothing after it was checked. `lightning-hpu run --emulate 1` runs the script in full."
)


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
        self._runs, self._fabric_steps = ShortRuns(runner, self), 0
        self.is_shortened = False  # whether the script has gone on from training that was cut short
        self._ranks = RankComparison(runner, self._report)
        repair = DeviceRepair(self._add_finding)
        repair.replace_cuda_calls()
        replace(torch, "compile", self._compile)
        error = runner.run(self._load_bridge, repair, self._runs)
        if self._needs_peer:
            return None
        if self.is_shortened and isinstance(error, StopIteration):  # it has asked the loader for one more batch
            error = self._stop(runner.locator.raiser(error) or runner.start)
        has_failed = error is not None and not isinstance(error, Stop)
        if error and has_failed and not self._ranks.has_parted:
            if isinstance(error, Exception):
                traceback.print_exception(error)
            finding = errors.finding_for(error, runner.locator.raiser(error) or runner.start)
            if self.is_shortened and finding.kind == "error":
                finding = dataclasses.replace(finding, cure=_AFTER_SHORTENING, is_fatal=False)
            self._report.add(finding)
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

    def _stop(self, place: Place) -> Stop:
        where = f"{shortened(place.file)}:{place.line}"
        self._report.note(f"The training loop was stopped at {where}. What the script does later was not checked.")
        return Stop()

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
        given = {"checking": self, "model_checkpoint": _internals.lightning_of(adapter).pl.callbacks.ModelCheckpoint}
        check = type("StoppingCheck", (_Stopping, callbacks.GaudiCheck), given)(self._steps)
        check.report = self._report
        trainer.callbacks.insert(0, check)

    @contextmanager
    def fabric_step(self, stage: str, module: Any, strategy: Any, inputs: Any) -> Iterator[None]:
        self._watch = self._watch or Watch(strategy, Locator(module.module))
        self._fabric_steps += stage == "training"
        strategy.ends_pass = self._ends_pass
        if self._watch.steps(stage) < self._steps:
            with self._watch.step(stage, dict(named_tensors(inputs, "inputs")), self._runner.here):
                yield
        elif stage == "training" and (self.is_shortened or self._fabric_steps > self._steps + _STEPS_IN_A_BATCH):
            raise self._stop(self._runner.here())
        else:
            yield

    def _ends_pass(self, batches: int) -> bool:
        """End the epoch after the watched steps, so that the script goes on to validate and save. Shorten that too."""
        if self.is_shortened:
            return batches >= self._steps
        self.is_shortened = self._fabric_steps >= self._steps and not self._runs.is_in_step
        return self.is_shortened


class _Stopping:
    """Goes before `GaudiCheck` in the list of bases."""

    checking: Checking
    model_checkpoint: type  # of the script's copy of Lightning
    _watch: Watch
    _limit: Callable[[Any, str], int]

    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        if self._watch.steps("training") >= self._limit(trainer, "training"):
            validate_and_stop(trainer)

    def on_train_end(self, trainer: Any, *_: Any) -> None:
        if self._watch.steps("training") >= self._limit(trainer, "training"):
            self.checking.is_shortened = True
            for checkpoint in trainer.checkpoint_callbacks:  # the script may go on to load what they would have saved
                if isinstance(checkpoint, self.model_checkpoint):
                    _internals.save_once(checkpoint, trainer)

    def _note_error(self, finding: Finding) -> None:
        """The script may catch it."""

    def _announce(self, trainer: Any) -> None:
        """The command prints the report, once."""
