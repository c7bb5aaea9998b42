"""The steps at which Lightning writes to its loggers, and so waits for the card anyway."""

from collections.abc import Mapping

from lightning.pytorch import Trainer


def ends_step(trainer: Trainer) -> bool:
    """Whether the current training batch is the last before an optimizer step."""
    return not trainer.fit_loop._should_accumulate()


def is_logging_step(trainer: Trainer) -> bool:
    return ends_step(trainer) and trainer._logger_connector.should_update_logs


def log_numbers(trainer: Trainer, numbers: Mapping[str, float]) -> None:
    """Unlike `self.log`, this sends nothing to the card."""
    for logger in trainer.loggers:
        logger.log_metrics(dict(numbers), step=trainer.fit_loop.epoch_loop._batches_that_stepped)
