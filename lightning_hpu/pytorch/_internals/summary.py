"""Mends the model summary of ZeRO 3 in Lightning 2.5, which has a column for FLOPs that it does not count."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from lightning_hpu._core.patching import replace, replaced

from .._lightning import pl


@contextmanager
def without_missing_column(trainer: Any) -> Iterator[None]:
    """Meanwhile the Trainer's summaries leave that column out. Lightning 2.6 needs no change."""
    with ExitStack() as stack:
        if not hasattr(pl.utilities.model_summary.ModelSummary, "flop_counts"):
            for callback in trainer.callbacks:
                if isinstance(callback, pl.callbacks.ModelSummary):
                    stack.enter_context(replaced(callback, "_summary", _summary))
        yield


def _summary(stock: Callable[..., Any], *args: Any) -> Any:
    summary = stock(*args)
    summary.flop_counts = {}
    replace(summary, "_get_summary_data", lambda stock: [column for column in stock() if column[0] != "FLOPs"])
    return summary
