"""What changes in one Trainer for the time of a run on several ranks."""

import signal
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from lightning_hpu._core.patching import replaced

from .._lightning import SIGTERMException

_STEPS_WITHOUT_LOGGING = 50


@contextmanager
def agreeing_on_sigterm_at_logging_steps(trainer: Any) -> Iterator[None]:
    """Lightning asks every rank in every step, and waits for the answer. Logging waits anyway, so ask then."""
    signals, loop = trainer._signal_connector, trainer.fit_loop.epoch_loop
    received = False

    def note(*_: Any) -> None:
        # No collective here, unlike in Lightning's handler: it could fall between any two of the step's own.
        nonlocal received
        if not received:
            trainer.strategy.launcher.kill(signal.SIGTERM)
        received = True
        signals.received_sigterm = trainer.state.fn != "fit" or trainer.world_size == 1

    def agree(_: Any) -> None:
        between_steps = loop.batch_progress.current.ready % trainer.accumulate_grad_batches == 0
        is_due = loop._batches_that_stepped % (trainer.log_every_n_steps or _STEPS_WITHOUT_LOGGING) == 0
        if between_steps and is_due and trainer.strategy.reduce_boolean_decision(received, all=False):
            signals.received_sigterm = True
            raise SIGTERMException

    with replaced(signals, "_sigterm_notifier_fn", note), replaced(loop, "_broadcast_sigterm_tensor", agree):
        yield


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
    """Lightning forgets this argument for a strategy that restores its checkpoint after the set-up."""

    def restore(stock: Callable[..., None], path: Any, *_: Any) -> None:
        stock(path, weights_only)

    if weights_only is None:
        return nullcontext()
    return replaced(trainer._checkpoint_connector, "_restore_modules_and_callbacks", restore)
