"""Puts our parts around the step of an engine that has an optimizer."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from lightning_hpu._core.parallel.zero.edits import Edits
from lightning_hpu._core.parallel.zero.gradients import WholeGradients
from lightning_hpu._core.parallel.zero.skipping import Skipping
from lightning_hpu._core.parallel.zero.usage import Usage
from lightning_hpu._core.patching import replaced


class Training:
    """Holds an engine that trains. It outlives the run, since only the engine can save the optimizer's state."""

    def __init__(self, engine: Any, max_norm: float) -> None:
        self.engine, self._usage = engine, Usage(engine.module)
        self.edits, self.gradients = Edits(engine), WholeGradients(engine, self._usage, max_norm)
        self._skipping = Skipping(engine)
        engine.optimizer.defaults = engine.basic_optimizer.defaults  # for `LearningRateMonitor`

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Meanwhile the engine averages, steps and clears gradients as plain PyTorch would."""
        with (
            self._usage.attached(self.engine),
            replaced(self.engine, "step", self._step),
            replaced(self.engine.optimizer, "zero_grad", self.gradients.zero_grad),
        ):
            yield

    def _step(self, stock: Callable[..., None], **options: Any) -> None:
        self.gradients.before_step()
        self.edits.before_step()
        with self._usage.stepping() as used, self._skipping.only(used):
            stock(**options)
