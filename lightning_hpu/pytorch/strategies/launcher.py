"""Fabric's launchers, with what a run of the Trainer needs on each rank."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from typing_extensions import override

from lightning_hpu._core.parallel import shards
from lightning_hpu._core.patching import replaced

from .._internals import runs, sigterm, unequal
from .._lightning import (
    MisconfigurationException,
    MultiProcessingLauncher,
    SubprocessScriptLauncher,
    Supervising,
    leaving_the_cards_to_children,
)


class SupervisingLauncher(Supervising, SubprocessScriptLauncher):
    """Starts the script again for each rank."""

    @override
    def launch(self, function: Callable[..., Any], *args: Any, trainer: Any = None, **kwargs: Any) -> Any:
        return super().launch(partial(_run_on_rank, trainer, function), *args, **kwargs)


class SpawningLauncher(MultiProcessingLauncher):
    """Forks or spawns the ranks for one run. This process takes no card, and gets rank 0's results."""

    @override
    def launch(self, function: Callable[..., Any], *args: Any, trainer: Any = None, **kwargs: Any) -> Any:
        self.procs = []
        with leaving_the_cards_to_children():
            return super().launch(partial(_run_on_rank, trainer, function), *args, trainer=trainer, **kwargs)

    @override
    def _collect_rank_zero_results(self, trainer: Any, results: Any) -> Any:
        module = trainer.lightning_module
        if trainer.state.fn != "fit":
            return super()._collect_rank_zero_results(trainer, results)
        weights = shards.gather_on_rank_zero(module.state_dict(keep_vars=True))
        with replaced(module, "state_dict", lambda _: weights):
            return super()._collect_rank_zero_results(trainer, results)


def _run_on_rank(trainer: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if trainer is None:
        return function(*args, **kwargs)
    weights_only = inspect.signature(function).bind(*args, **kwargs).arguments.get("weights_only")
    with (
        sigterm.agreeing_on_sigterm(trainer),
        runs.restoring_with(trainer, weights_only),
        unequal.keeping_ranks_together(trainer),
    ):
        try:
            return function(*args, **kwargs)
        except Exception as error:
            if "autograd's threading" in str(error):
                raise MisconfigurationException(
                    "PyTorch cannot train in a process that was forked after a backward pass. Restart the notebook's"
                    ' kernel and train on the cards first, or run a script with `strategy="hpu_fast_ddp"`.'
                ) from None
            if explanation := trainer.strategy.explain(error):
                raise MisconfigurationException(explanation) from error
            raise
