"""Forwards the hooks of processes to the core: supervised ranks, HCCL, and exact reductions."""

from collections.abc import Callable
from typing import Any

from typing_extensions import override

from lightning_hpu._core.distributed import collectives, replicas

from .._lightning import (
    DDPStrategy,
    MultiProcessingLauncher,
    SupervisingLauncher,
    TrainerRankHooks,
    choose_launcher,
    join_process_group,
    leaving_the_cards_to_children,
)


class RankHooks(DDPStrategy):
    """It goes between `CardHooks` and Fabric's strategy in the list of bases."""

    # These are the same as under the Trainer.
    barrier = TrainerRankHooks.barrier
    all_reduce = TrainerRankHooks.reduce

    @override
    def _configure_launcher(self) -> None:
        self._launcher = choose_launcher(self, self._start_method, _Launcher, _SpawningLauncher)

    @override
    def _setup_distributed(self) -> None:
        self._set_world_ranks()
        self._process_group_backend = self._process_group_backend or collectives.BACKEND
        join_process_group(self.cluster_environment, self._process_group_backend, self._timeout)

    @override
    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        if closure := kwargs.get("closure"):
            kwargs["closure"] = replicas.with_one_loss(closure, optimizer, self.all_reduce)
        return super().optimizer_step(optimizer, **kwargs)


class _Launcher(SupervisingLauncher):
    @override
    def launch(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Every argument is the user's, also one that is called `trainer`."""
        with self.running_ranks():
            return function(*args, **kwargs)


class _SpawningLauncher(MultiProcessingLauncher):
    @override
    def launch(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with leaving_the_cards_to_children():
            return super().launch(function, *args, **kwargs)
