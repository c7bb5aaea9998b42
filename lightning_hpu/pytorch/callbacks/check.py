import itertools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partialmethod
from typing import Any

from typing_extensions import override

from lightning_hpu import emulator
from lightning_hpu._core.batches import named_tensors
from lightning_hpu._core.patching import replaced
from lightning_hpu._core.torch_internals import tree_leaves
from lightning_hpu.diagnostics import errors
from lightning_hpu.diagnostics.report import Finding, Report
from lightning_hpu.diagnostics.source_lines import Locator, Place, definition
from lightning_hpu.diagnostics.watch import Watch
from lightning_hpu.emulator import cpu_fallbacks

from .. import _internals
from .._lightning import Callback, LightningModule, Trainer
from .memory import require_hpu

_LOADERS = {
    "training": "train_dataloader",
    "validation": "val_dataloaders",
    "test": "test_dataloaders",
    "predict": "predict_dataloaders",
}


def conclude(watch: Watch, report: Report) -> None:
    report.emulated = emulator.is_active()
    if report.emulated and (unknown := sorted(itertools.filterfalse(cpu_fallbacks.is_known, watch.operators))):
        report.note(f"It is not known whether a card has these operators: {', '.join(unknown)}.")
    watch.conclude(report)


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
        self._watch: Any = None
        self._watching = ExitStack()

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        require_hpu(self, trainer)
        self._locator = Locator(pl_module)
        self._watch = Watch(trainer.strategy, self._locator)

    def _limit(self, trainer: Trainer, stage: str) -> int:
        return max(self.steps, 2 * trainer.accumulate_grad_batches) if stage == "training" else self.steps

    def _start(self, stage: str, trainer: Trainer, model: LightningModule, batch: Any, *_: Any, **__: Any) -> None:
        self._watching.close()
        if self._watch.steps(stage) >= self._limit(trainer, stage):
            return

        def source() -> Place:
            return self._data_source(getattr(trainer, _LOADERS[stage])) or definition(getattr(model, f"{stage}_step"))

        # The module's own batch-end hook belongs to the step, and comes after ours.
        self._watching.enter_context(replaced(_internals.logger_connector(trainer), "on_batch_end", self._end_batch))
        accumulated = (trainer.fit_loop.epoch_loop.batch_progress.current.ready - 1) % trainer.accumulate_grad_batches
        starts_turn = not (stage == "training" and accumulated)
        self._watching.enter_context(
            self._watch.step(stage, dict(named_tensors(batch)), source, starts_turn=starts_turn)
        )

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
        if self._watch and self._watch.has_steps:
            if isinstance(exception, Exception) and (place := self._locator.raiser(exception)):
                self._note_error(errors.finding_for(exception, place))
            self._conclude(trainer)

    def _note_error(self, finding: Finding) -> None:
        self.report.add(finding)

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._watching.close()
        if self._watch and self._watch.has_steps:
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
        conclude(self._watch, self.report)
        self._announce(trainer)

    def _announce(self, trainer: Trainer) -> None:
        if trainer.is_global_zero:
            print(f"\n{self.report}", file=sys.stderr)
