"""Named functions over the Trainer's private state."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from lightning_hpu._core.parallel import shards
from lightning_hpu._core.precision import without_autocast

from .._lightning import LightningModule, Trainer, pl

# Reading


def ends_step(trainer: Trainer) -> bool:
    """Whether the current training batch is the last before an optimizer step."""
    return not trainer.fit_loop._should_accumulate()


def is_logging_step(trainer: Trainer) -> bool:
    """Whether Lightning writes to its loggers after the current training batch, and so waits for the card anyway."""
    return ends_step(trainer) and trainer._logger_connector.should_update_logs


def is_compiled(model: LightningModule) -> bool:
    return model._compiler_ctx is not None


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


def _update_metrics_without_autocast(results: Any, key: str, value: Any, *args: Any) -> None:
    with without_autocast():
        type(results).update_metrics(results, key, shards.whole(value), *args)  # it may be a norm of FSDP's shards


def attached_trainer(model: LightningModule | None) -> Trainer | None:
    return None if model is None else model._trainer


def evaluate_without_inference_mode(trainer: Trainer) -> None:
    """Lightning then uses `no_grad`, as it always does for the validation within `fit`."""
    for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
        loop.inference_mode = False


def new_optimizers(model: LightningModule) -> tuple[list[Any], list[Any]]:
    """And the configs of their schedulers, from `configure_optimizers`."""
    made: tuple[list[Any], list[Any]] = pl.core.optimizer._init_optimizers_and_lr_schedulers(model)
    return made
