"""Changes the connectors of one Trainer for the time of a run."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from lightning_hpu._core.patching import replaced


@contextmanager
def calling_when_the_host_waits(trainer: Any, action: Callable[[], None]) -> Iterator[None]:
    """Call `action` before Lightning writes to a logger, and before the hooks that end an epoch and reset metrics."""

    def log(stock: Callable[..., None], metrics: Any, *args: Any, **kwargs: Any) -> None:
        if trainer.loggers and metrics:
            action()
        stock(metrics, *args, **kwargs)

    def end_epoch(stock: Callable[[], None]) -> None:
        action()
        stock()

    connector = trainer._logger_connector
    with replaced(connector, "log_metrics", log), replaced(connector, "epoch_end_reached", end_epoch):
        yield


def restoring_with(trainer: Any, weights_only: bool | None) -> AbstractContextManager[Any]:
    """Restore the checkpoint with this `weights_only`.

    Lightning forgets the argument for a strategy that restores its checkpoint after the set-up.
    """

    def restore(stock: Callable[..., None], path: Any, *_: Any) -> None:
        stock(path, weights_only)

    if weights_only is None:
        return nullcontext()
    return replaced(trainer._checkpoint_connector, "_restore_modules_and_callbacks", restore)
