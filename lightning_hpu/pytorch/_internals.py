"""Named functions over the Trainer's private state."""

import signal
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any

from torch import Tensor

from lightning_hpu._core.connector import refuse_other_adapters
from lightning_hpu._core.precision import without_autocast

from ._lightning import PACKAGE, CallbackConnector, LightningModule, SIGTERMException, Trainer, pl

_STEPS_WITHOUT_LOGGING = 50

# Reading


def ends_step(trainer: Trainer) -> bool:
    """Whether the current training batch is the last before an optimizer step."""
    return not trainer.fit_loop._should_accumulate()


def is_logging_step(trainer: Trainer) -> bool:
    """Whether Lightning writes to its loggers after the current training batch, and so waits for the card anyway."""
    return ends_step(trainer) and trainer._logger_connector.should_update_logs


def is_compiled(model: LightningModule) -> bool:
    return model._compiler_ctx is not None


def batches_per_loader(trainer: Trainer) -> Any:
    """In the validation, test or prediction that is running."""
    loop: Any = trainer._active_loop
    return loop.max_batches


def logger_connector(trainer: Trainer) -> Any:
    """Its `on_batch_end` comes after every other hook of a batch."""
    return trainer._logger_connector


# Changing one Trainer or one module


def log_numbers(trainer: Trainer, numbers: Mapping[str, float]) -> None:
    """Unlike `self.log`, this sends nothing to the card."""
    for logger in trainer.loggers:
        logger.log_metrics(dict(numbers), step=trainer.fit_loop.epoch_loop._batches_that_stepped)


def set_device_mesh(model: LightningModule, mesh: Any) -> None:
    model._device_mesh = mesh


def log_outside_autocast(trainer: Trainer) -> None:
    """`self.log` multiplies each value by the batch size, and the vendor's autocast would round that to 16 bits."""
    for results in _result_collections(trainer):
        results.update_metrics = partial(_update_metrics_without_autocast, results)


def restore_logging(trainer: Trainer) -> None:
    for results in _result_collections(trainer):
        vars(results).pop("update_metrics", None)


def _result_collections(trainer: Trainer) -> list[Any]:
    training = trainer.fit_loop.epoch_loop
    return [loop._results for loop in (training, training.val_loop, trainer.validate_loop, trainer.test_loop)]


def _update_metrics_without_autocast(results: Any, *args: Any) -> None:
    with without_autocast():
        type(results).update_metrics(results, *args)


def attached_trainer(model: LightningModule | None) -> Trainer | None:
    return None if model is None else model._trainer


def evaluate_without_inference_mode(trainer: Trainer) -> None:
    """Lightning then uses `no_grad`, as it always does for the validation within `fit`."""
    for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
        loop.inference_mode = False


@contextmanager
def agreeing_on_sigterm_at_logging_steps(trainer: Any) -> Iterator[None]:
    """Lightning asks every rank in every step, and waits for the answer. Logging waits anyway, so ask then."""
    signals, loop = trainer._signal_connector, trainer.fit_loop.epoch_loop
    received = False

    def note(signum: int, frame: Any) -> None:
        # No collective here, unlike in Lightning's handler: it could fall between any two of the step's own.
        nonlocal received
        if not received:
            trainer.strategy.launcher.kill(signal.SIGTERM)
        received = True
        signals.received_sigterm = trainer.state.fn != "fit"

    def agree() -> None:
        between_steps = loop.batch_progress.current.ready % trainer.accumulate_grad_batches == 0
        is_due = loop._batches_that_stepped % (trainer.log_every_n_steps or _STEPS_WITHOUT_LOGGING) == 0
        if between_steps and is_due and trainer.strategy.reduce_boolean_decision(received, all=False):
            signals.received_sigterm = True
            raise SIGTERMException

    signals._sigterm_notifier_fn, loop._broadcast_sigterm_tensor = note, agree
    try:
        yield
    finally:
        vars(signals).pop("_sigterm_notifier_fn", None)
        vars(loop).pop("_broadcast_sigterm_tensor", None)


# Changing Lightning


def refuse_callbacks_of_the_other_copy() -> None:
    """As the Trainer is built, which would otherwise fail on them with "Expected a parent"."""
    stock = CallbackConnector.on_trainer_init

    @wraps(stock)
    def on_trainer_init(connector: Any, callbacks: Any, *args: Any, **kwargs: Any) -> None:
        refuse_other_adapters(callbacks if isinstance(callbacks, list | tuple) else [callbacks], PACKAGE)
        stock(connector, callbacks, *args, **kwargs)

    CallbackConnector.on_trainer_init = on_trainer_init


def repair_default_map_location() -> None:
    """For `load_from_checkpoint`. In lazy mode `torch.load` passes tensors, not storages, and takes no None back."""
    pl.core.saving._default_map_location = partial(_map_location, pl.core.saving._default_map_location)


def _map_location(stock: Callable[..., Any], stored: Any, location: Any) -> Any:
    return stored if isinstance(stored, Tensor) else stock(stored, location)
