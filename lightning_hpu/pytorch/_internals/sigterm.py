"""Lets the ranks of a Trainer answer SIGTERM together.

Lightning's handler makes a collective, which could fall between any two of a step's own. Its loop also asks the
ranks before every batch, which makes the host wait for the card. Ours only notes the signal, and the hosts agree later.
"""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from lightning_hpu._core.distributed.store import Exchange

from .._lightning import SIGTERMException, Trainer

_STEPS_WITHOUT_LOGGING = 50


def defer_sigterm(trainer: Trainer) -> Callable[[], bool]:
    """Leave it to the caller to stop the current run on SIGTERM. Call this in a `setup` hook, on any accelerator.

    Returns:
        A function that tells whether any rank has received the signal. All ranks must call it at the same points.
        It waits for no card. Once it says so, save what you need, and raise Lightning's `SIGTERMException`.
    """
    handler = _Handler(trainer, is_deferred=True)
    handler.install()
    return handler.has_reached_any_rank


@contextmanager
def agreeing_on_sigterm(trainer: Any) -> Iterator[None]:
    """Stop training on all ranks at the first logging step after one has received SIGTERM."""
    if trainer.world_size > 1:
        _Handler(trainer, is_deferred=False).install()
    try:
        yield
    finally:
        vars(trainer._signal_connector).pop("_sigterm_notifier_fn", None)
        vars(trainer.fit_loop.epoch_loop).pop("_broadcast_sigterm_tensor", None)


class _Handler:
    def __init__(self, trainer: Any, *, is_deferred: bool) -> None:
        self._trainer, self._run, self._is_deferred = trainer, trainer.state.fn, is_deferred
        self._exchange = Exchange("sigterm")
        self._is_received = False

    def install(self) -> None:
        signals, loop = self._trainer._signal_connector, self._trainer.fit_loop.epoch_loop
        assert signals._sigterm_notifier_fn and loop._broadcast_sigterm_tensor  # so that a rename raises
        signals._sigterm_notifier_fn = self._note
        if self._run == "fit":
            loop._broadcast_sigterm_tensor = self._stop_if_agreed

    def has_reached_any_rank(self) -> bool:
        is_alone = self._trainer.world_size == 1
        is_agreed = self._is_received if is_alone else any(self._exchange.gather(self._is_received))
        self._trainer._signal_connector.received_sigterm = is_agreed
        return is_agreed

    def _note(self, *_: Any) -> None:
        trainer = self._trainer
        if not self._is_received and trainer.strategy.launcher is not None:
            trainer.strategy.launcher.kill(signal.SIGTERM)  # passes the signal on to the ranks that this one started
        self._is_received = True
        will_be_asked = trainer.state.fn == self._run and (self._is_deferred or self._run == "fit")
        if not will_be_asked:
            trainer._signal_connector.received_sigterm = True  # Lightning then stops after the current batch

    def _stop_if_agreed(self) -> None:
        trainer, loop = self._trainer, self._trainer.fit_loop.epoch_loop
        between_steps = loop.batch_progress.current.ready % trainer.accumulate_grad_batches == 0
        is_due = loop._batches_that_stepped % (trainer.log_every_n_steps or _STEPS_WITHOUT_LOGGING) == 0
        if not self._is_deferred and between_steps and is_due and self.has_reached_any_rank():
            raise SIGTERMException
