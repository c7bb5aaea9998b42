"""Starts one process per card, and joins them into a supervised job."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from subprocess import Popen
from typing import Any

from typing_extensions import Self, override

from lightning_hpu._core import bridge
from lightning_hpu._core.distributed.local_ranks import local_ranks
from lightning_hpu._core.distributed.supervision import supervisor

from .. import _internals
from .._lightning import ClusterEnvironment, SubprocessScriptLauncher, init_dist_connection, set_num_threads_if_needed
from ..plugins.environments import undo_bridge_defaults


class SupervisingLauncher(SubprocessScriptLauncher):
    """Ends the ranks that it started when one of them has ended with an error, or was killed."""

    @classmethod
    def for_strategy(cls, strategy: Any, start_method: str) -> Self:
        if start_method != "popen":
            raise ValueError(f"HPU ranks are started as scripts. Leave `start_method={start_method!r}` out.")
        if bridge.is_loaded():
            undo_bridge_defaults(strategy.cluster_environment, strategy.num_nodes)
        return cls(strategy.cluster_environment, strategy.num_processes, strategy.num_nodes)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "procs": []}

    @override
    def launch(self, function: Callable[..., Any], *args: Any, trainer: Any = None, **kwargs: Any) -> Any:
        sigterm = nullcontext() if trainer is None else _internals.agreeing_on_sigterm_at_logging_steps(trainer)
        with self.running_ranks(), sigterm:
            return function(*args, **kwargs)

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


def join_process_group(environment: ClusterEnvironment | None, backend: str, timeout: timedelta | None) -> None:
    """As Lightning does, but without `device_id`, which older bridges refuse."""
    assert environment is not None
    init_dist_connection(environment, backend, timeout=timeout)
    supervisor.start()
