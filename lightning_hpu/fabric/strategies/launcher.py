"""Starts one process per card, and joins them into a supervised job."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from subprocess import Popen
from typing import Any

from typing_extensions import override

from lightning_hpu._core import bridge, cards, connector
from lightning_hpu._core.distributed.local_ranks import local_ranks
from lightning_hpu._core.distributed.supervision import supervisor

from .._lightning import (
    ClusterEnvironment,
    MisconfigurationException,
    MultiProcessingLauncher,
    SubprocessScriptLauncher,
    init_dist_connection,
    set_num_threads_if_needed,
)
from ..plugins.environments import undo_bridge_defaults


class Supervising:
    """Goes before either adapter's launcher of scripts. It ends all ranks when one has failed, or was killed."""

    cluster_environment: ClusterEnvironment
    num_processes: int
    num_nodes: int
    _call_children_scripts: Callable[[], None]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "procs": []}

    @property
    def is_interactive_compatible(self) -> bool:
        return self.num_processes == 1 or self.cluster_environment.creates_processes_externally

    def launch(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.cluster_environment.validate_settings(num_devices=self.num_processes, num_nodes=self.num_nodes)
        if not self.cluster_environment.creates_processes_externally:
            local_ranks.start(self._start_processes)
        set_num_threads_if_needed(num_processes=self.num_processes)
        with local_ranks.running():
            return function(*args, **kwargs)

    def _start_processes(self) -> list[Popen[Any]]:
        self.procs: list[Popen[Any]] = []
        self._call_children_scripts()
        return self.procs


class SupervisingLauncher(Supervising, SubprocessScriptLauncher):
    """Starts the script again for each rank."""


class SpawningLauncher(MultiProcessingLauncher):
    """Forks or spawns the ranks for one run. This process takes no card."""

    @override
    def launch(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with leaving_the_cards_to_children():
            return super().launch(function, *args, **kwargs)


def choose_launcher(strategy: Any, start_method: str, for_scripts: Any, for_spawning: Any) -> Any:
    """Make the launcher for a start method from one of the two classes."""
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
    """Refuse to fork or spawn from a process that holds a card, and let each child choose its own."""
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


def join_process_group(environment: ClusterEnvironment | None, backend: str, timeout: timedelta | None) -> None:
    """Join it as Lightning does, but without `device_id`, which older bridges refuse."""
    assert environment is not None
    init_dist_connection(environment, backend, timeout=timeout)
    supervisor.start()
