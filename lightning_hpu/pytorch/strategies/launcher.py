"""Starts one process per card, and joins them into a supervised job."""

import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from subprocess import Popen
from typing import Any

from typing_extensions import override

from lightning_hpu._core import bridge, cards, connector
from lightning_hpu._core.distributed.local_ranks import local_ranks
from lightning_hpu._core.distributed.supervision import supervisor
from lightning_hpu._core.parallel import shards
from lightning_hpu._core.patching import replaced

from .._internals import runs, unequal
from .._lightning import (
    ClusterEnvironment,
    MisconfigurationException,
    MultiProcessingLauncher,
    SubprocessScriptLauncher,
    init_dist_connection,
    set_num_threads_if_needed,
)
from ..plugins.environments import undo_bridge_defaults


class SupervisingLauncher(SubprocessScriptLauncher):
    """Starts the script again for each rank. It ends them all when one has ended with an error, or was killed."""

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "procs": []}

    @property
    @override
    def is_interactive_compatible(self) -> bool:
        return self.num_processes == 1 or self.cluster_environment.creates_processes_externally

    @override
    def launch(self, function: Callable[..., Any], *args: Any, trainer: Any = None, **kwargs: Any) -> Any:
        with self.running_ranks():
            return _run_on_rank(trainer, function, *args, **kwargs)

    @contextmanager
    def running_ranks(self) -> Iterator[None]:
        self.cluster_environment.validate_settings(num_devices=self.num_processes, num_nodes=self.num_nodes)
        if not self.cluster_environment.creates_processes_externally:
            local_ranks.start(self._start_processes)
        set_num_threads_if_needed(num_processes=self.num_processes)
        with local_ranks.running():
            yield

    def _start_processes(self) -> list[Popen[Any]]:
        self._call_children_scripts()
        return self.procs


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


def choose_launcher(strategy: Any, start_method: str, for_scripts: Any, for_spawning: Any) -> Any:
    if bridge.is_loaded():
        undo_bridge_defaults(strategy.cluster_environment, strategy.num_nodes)
    if start_method != "popen":
        return for_spawning(strategy, start_method)
    launcher = for_scripts(strategy.cluster_environment, strategy.num_processes, strategy.num_nodes)
    if connector.is_interactive() and not launcher.is_interactive_compatible:
        return for_spawning(strategy, "fork")  # a notebook has no script to start again
    return launcher


@contextmanager
def leaving_the_cards_to_children() -> Iterator[None]:
    if cards.is_held():
        raise MisconfigurationException(
            "This process holds a card, which it cannot give back or pass on, so it cannot fork or spawn ranks."
            " Restart it, or the notebook's kernel, and use no hpu tensor and no single card before this run. Or run a"
            ' script with `strategy="hpu_fast_ddp"`.'
        )
    module = os.environ.pop(cards.MODULE_ID, None)  # it would point every rank at one card
    try:
        yield
    finally:
        if module is not None:
            os.environ[cards.MODULE_ID] = module


def _run_on_rank(trainer: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if trainer is None:
        return function(*args, **kwargs)
    weights_only = inspect.signature(function).bind(*args, **kwargs).arguments.get("weights_only")
    with (
        runs.agreeing_on_sigterm_at_logging_steps(trainer),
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


def join_process_group(environment: ClusterEnvironment | None, backend: str, timeout: timedelta | None) -> None:
    """As Lightning does, but without `device_id`, which older bridges refuse."""
    assert environment is not None
    init_dist_connection(environment, backend, timeout=timeout)
    supervisor.start()
