"""What Lightning's loops do that suits no card. Each function changes one Trainer only."""

import signal
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.utilities.exceptions import SIGTERMException

_STEPS_WITHOUT_LOGGING = 50


def log_outside_autocast(trainer: pl.Trainer) -> None:
    """`self.log` multiplies each value by the batch size, and the vendor's autocast would round that to 16 bits."""
    training = trainer.fit_loop.epoch_loop
    for loop in (training, training.val_loop, trainer.validate_loop, trainer.test_loop):
        results: Any = loop._results
        if "update_metrics" not in vars(results):
            results.update_metrics = _without_autocast(results.update_metrics)


def _without_autocast(function: Any) -> Any:
    def wrapper(*args: Any) -> Any:
        if not torch.is_autocast_enabled("hpu"):
            return function(*args)
        with torch.autocast("hpu", enabled=False):
            return function(*args)

    return wrapper


def evaluate_without_inference_mode(trainer: pl.Trainer) -> None:
    """Lightning then uses `no_grad`, as it always does for the validation within `fit`."""
    for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
        loop.inference_mode = False


def agree_on_sigterm_at_logging_steps(trainer: Any) -> None:
    """Lightning asks every rank in every step, and waits for the answer. Logging waits anyway, so ask then."""
    signals, loop = trainer._signal_connector, trainer.fit_loop.epoch_loop
    received = False

    def note(signum: int, frame: Any) -> None:
        # No collective here, unlike in Lightning's handler: it could fall between any two of the step's own.
        nonlocal received
        if not received and trainer.strategy.launcher is not None:
            trainer.strategy.launcher.kill(signal.SIGTERM)
        received = True
        signals.received_sigterm = trainer.state.fn != "fit"

    def agree() -> None:
        between_steps = loop.batch_progress.current.ready % trainer.accumulate_grad_batches == 0
        is_due = loop._batches_that_stepped % (trainer.log_every_n_steps or _STEPS_WITHOUT_LOGGING) == 0
        if between_steps and is_due and trainer.strategy.reduce_boolean_decision(received, all=False):
            signals.received_sigterm = True
            raise SIGTERMException

    signals._sigterm_notifier_fn = note
    loop._broadcast_sigterm_tensor = agree
