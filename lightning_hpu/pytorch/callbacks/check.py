import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partialmethod
from itertools import pairwise
from typing import Any

from typing_extensions import override

from lightning_hpu import emulator
from lightning_hpu._core import bridge
from lightning_hpu._core.kernels import attention
from lightning_hpu._core.patching import replaced
from lightning_hpu._core.torch_internals import tree_leaves
from lightning_hpu.diagnostics import errors
from lightning_hpu.diagnostics.analysis import Analysis
from lightning_hpu.diagnostics.report import Finding, Report, in_units
from lightning_hpu.diagnostics.source_lines import Locator, Place, definition

from .. import _internals
from .._lightning import Callback, LightningModule, Trainer
from ..strategies import HPUDeepSpeedStrategy, HPUFSDPStrategy
from ..strategies.card_hooks import CardHooks
from .memory import require_hpu
from .recompilation import named_tensors

_LOADERS = {
    "training": "train_dataloader",
    "validation": "val_dataloaders",
    "test": "test_dataloaders",
    "predict": "predict_dataloaders",
}
_FEWEST_STEPS = 5
_LEAK_BYTES = 2**20


class GaudiCheck(Callback):
    """Watches the first `steps` batches of each stage for what makes a card slow, and prints a report at the end.

    It changes no result. Watched steps are slower, and run without HPU graphs or `torch.compile`, which would hide
    their operators; later steps run as usual.

    Attributes:
        report: What was found in each `fit`, `validate`, `test` and `predict` that has ended.
    """

    def __init__(self, steps: int = 30) -> None:
        if steps < 1:
            raise ValueError(f"`steps` must be at least 1, but is {steps}.")
        self.steps = steps
        self.report = Report()
        self._analyses: dict[str, Analysis] = {}
        self._watching = ExitStack()

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        require_hpu(self, trainer)
        self._locator = Locator(pl_module)
        self._memory: list[int] = []
        self._fallbacks = bridge.cpu_fallbacks()
        self._attention_calls = attention.calls.copy()

    def _limit(self, trainer: Trainer, stage: str) -> int:
        return max(self.steps, 2 * trainer.accumulate_grad_batches) if stage == "training" else self.steps

    def _start(self, stage: str, trainer: Trainer, model: LightningModule, batch: Any, *_: Any, **__: Any) -> None:
        self._watching.close()
        training = stage == "training"
        if stage not in self._analyses:
            is_sharded = isinstance(trainer.strategy, HPUDeepSpeedStrategy | HPUFSDPStrategy)
            source = self._data_source(getattr(trainer, _LOADERS[stage])) or definition(getattr(model, f"{stage}_step"))
            self._analyses[stage] = Analysis(self._locator, source, training=training, graphable=not is_sharded)
        if self._analyses[stage].steps >= self._limit(trainer, stage):
            return
        if training:
            self._memory.append(bridge.hpu().memory_allocated())
        assert isinstance(trainer.strategy, CardHooks)
        self._watching.enter_context(trainer.strategy.runtime.paused())
        # The module's own batch-end hook belongs to the step, and comes after ours.
        self._watching.enter_context(replaced(_internals.logger_connector(trainer), "on_batch_end", self._end_batch))
        accumulated = (trainer.fit_loop.epoch_loop.batch_progress.current.ready - 1) % trainer.accumulate_grad_batches
        step = self._analyses[stage].step(dict(named_tensors(batch)), starts_turn=not (training and accumulated))
        self._watching.enter_context(step)

    on_train_batch_start = partialmethod(_start, "training")
    on_validation_batch_start = partialmethod(_start, "validation")
    on_test_batch_start = partialmethod(_start, "test")
    on_predict_batch_start = partialmethod(_start, "predict")

    def _end_batch(self, stock: Callable[[], None]) -> None:
        self._watching.close()
        stock()

    @override
    def on_predict_batch_end(self, *_: Any, **__: Any) -> None:
        self._watching.close()

    @override
    def on_train_epoch_end(self, *_: Any) -> None:
        self._watching.close()  # a batch-start hook can end the epoch

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._watching.close()
        if self._analyses:
            if isinstance(exception, Exception) and (place := self._locator.raiser(exception)):
                self._note_error(errors.finding_for(exception, place))
            self._conclude(trainer)

    def _note_error(self, finding: Finding) -> None:
        self.report.add(finding)

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._watching.close()
        if self._analyses:
            self._conclude(trainer)

    def _data_source(self, loaders: Any) -> Place | None:
        """The user's collate function, or else their data set."""
        for loader in tree_leaves(loaders):
            dataset = getattr(loader, "dataset", None)
            while hasattr(dataset, "indices"):  # a Subset
                dataset = getattr(dataset, "dataset", None)
            collate = getattr(loader, "collate_fn", None)
            collate = getattr(collate, "func", collate)
            methods = [getattr(dataset, name, None) for name in ("__getitem__", "__iter__")]
            for function in (collate, type(collate).__call__, *methods):
                if self._locator.owns(function):
                    return definition(function)
        return None

    def _conclude(self, trainer: Trainer) -> None:
        report = self.report
        report.mode, report.emulated = "lazy" if bridge.is_lazy() else "eager", emulator.is_active()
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
        now = bridge.cpu_fallbacks()
        if fallen := {name: new for name in now if (new := now[name] - self._fallbacks.get(name, 0))}:
            message = f"The card lacks {', '.join(fallen)} for these types, so the bridge computes on the CPU."
            place = definition(getattr(trainer.lightning_module, f"{next(iter(self._analyses))}_step"))
            report.add(Finding.at(place, "cpu_fallback", message, count=sum(fallen.values())))
        self._analyses = {}
        self._announce(trainer)

    def _announce(self, trainer: Trainer) -> None:
        if trainer.is_global_zero:
            print(f"\n{self.report}", file=sys.stderr)
