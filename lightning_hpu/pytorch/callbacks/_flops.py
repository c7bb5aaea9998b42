"""Finds the FLOPs of each batch of a Trainer's run."""

import math
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

from lightning_hpu._core.batches import named_tensors
from lightning_hpu._core.patching import replaced
from lightning_hpu.diagnostics.flops import FlopCounter

from .._lightning import LightningModule, Trainer, rank_zero_warn


class BatchFlops:
    """Counts the first training batch, and scales that to the others, unless the module has `flops_per_batch`."""

    def __init__(self) -> None:
        self._per_element: float | None = None
        self._counter: FlopCounter | None = None
        self._counting = ExitStack()

    def of(self, batch: Any, module: LightningModule) -> float:
        """Return the FLOPs of a batch, or NaN if they are not known."""
        counted = self._per_element and self._per_element * _elements(batch)
        return float(getattr(module, "flops_per_batch", counted) or math.nan)

    def start_batch(self, trainer: Trainer, batch: Any) -> None:
        if self._per_element is not None or self._counter or hasattr(trainer.lightning_module, "flops_per_batch"):
            return
        strategy: Any = trainer.strategy
        self._counter, self._size = FlopCounter(), _elements(batch)
        self._counting.enter_context(replaced(strategy, "training_step", partial(_in_python, strategy, self._counter)))
        if trainer.lightning_module.automatic_optimization:  # a checkpoint must recompute what the forward pass ran
            self._counting.enter_context(replaced(strategy, "backward", partial(_in_python, strategy, nullcontext())))

    def end_batch(self) -> None:
        if self._counter is None:
            return
        self._counting.close()
        counter, self._counter, self._per_element = self._counter, None, math.nan
        try:
            self._per_element = counter.total() / self._size
        except Exception as error:
            rank_zero_warn(f"The FLOPs could not be counted ({error}). Give the module a `flops_per_batch`.")


def _in_python(strategy: Any, context: Any, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run without HPU graphs and compiled code, which would hide the calls."""
    with strategy.runtime.paused(), context:
        return stock(*args, **kwargs)


def _elements(batch: Any) -> int:
    return max(1, sum(tensor.numel() for _, tensor in named_tensors(batch)))
