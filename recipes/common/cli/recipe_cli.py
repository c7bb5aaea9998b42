"""The command line of the recipes."""

import signal
import sys
import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint, ProgressBar, TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.utilities import rank_zero_info, rank_zero_only, rank_zero_warn
from lightning.pytorch.utilities.exceptions import SIGTERMException
from typing_extensions import override

from lightning_hpu import GaudiConfig, HPUCheckpointIO
from lightning_hpu.utilities import defer_sigterm, restart_with_gaudi_settings, use_default_switches

from .. import models
from .._internals import spawns_ranks
from ..data import TextDataModule
from ..errors import RecipeError
from . import best, checkpoints, claims, outputs, reading, resuming
from .options import RecipeOptions
from .predictions import PredictionWriter, describe_job
from .report import Report, table

_EPOCHS = 3
_LOGGERS: dict[Any, str] = {CSVLogger: "csv", TensorBoardLogger: "tensorboard"}
_ONE_RUN_ONLY = ("resume", "overwrite", "ckpt_path", "output_dir", "config")
_SPAWNED = (
    "Ranks that are forked or spawned, as in a notebook, take their scores with them when they end. Run the recipe"
    " from a shell with `--trainer.strategy ddp`, or with another strategy that has no `start_method`."
)


class RecipeCLI(RecipeOptions):
    """LightningCLI with presets, a run folder, resuming and a report.

    A subclass may override `report`, `switches` and `predict_callbacks`. The module needs `export(folder)`.
    """

    folder: outputs.RunFolder

    def __init__(
        self, model_class: type[LightningModule], data_class: type[LightningDataModule], **kwargs: Any
    ) -> None:
        with ExitStack() as self._claims:
            try:
                super().__init__(model_class, data_class, **kwargs)
            except (OSError, ValueError) as error:
                name = getattr(getattr(self, "model", None), "model_name_or_path", None)
                if not isinstance(error, RecipeError) and (explanation := models.explain(error, name)):
                    raise RecipeError(explanation) from error
                raise

    @classmethod
    def main(cls, model_class: type[LightningModule], data_class: type[LightningDataModule]) -> None:
        """Run as a program: with the Gaudi settings, and with mistakes as messages."""
        warnings.filterwarnings("ignore", ".*LeafSpec")  # Lightning's, about its own use of torch
        try:
            restart_with_gaudi_settings()
            cls(model_class, data_class)
        except (RecipeError, MisconfigurationException, OSError) as error:
            sys.exit(f"error: {error}")
        except SIGTERMException:
            rank_zero_info("Stopped by SIGTERM. To go on, run again with this run's `--output_dir` and `--resume`.")
            sys.exit(0 if getattr(rank_zero_only, "rank", 0) else 128 + signal.SIGTERM)

    def report(self) -> Report:
        return Report(warmup_steps=5 if self.subcommand == "fit" else 2)

    def switches(self) -> dict[str, dict[str, Any]]:
        """Return the switches for `lazy` and for `eager` mode, which apply on a card unless the user gives a config."""
        fixed = self.preset.switches if self.preset else {}
        return {mode: vars(GaudiConfig.recommended(**fixed.get(mode, {}))) for mode in ("lazy", "eager")}

    def predict_callbacks(self) -> list[Callback]:
        return [PredictionWriter(self.folder.path / "predictions.jsonl", resume=self.folder.resume)]

    @override
    def before_instantiate_classes(self) -> None:
        options, command = self.options, str(self.subcommand)
        path = Path(options.output_dir or self._claims.enter_context(claims.new_run_folder(self.recipe))).expanduser()
        resume, self._progress = options.resume, reading.local_path(options.ckpt_path)
        if command == "fit":
            if resume and not options.ckpt_path and (found := checkpoints.latest(outputs.checkpoint_path(path))):
                options.ckpt_path = str(found)
            given = options.ckpt_path and Path(options.ckpt_path).resolve()
            # A kill before the first periodic checkpoint may leave a best one. The run starts again, and keeps it.
            if resume and not given and not (path / "model").exists():
                given = checkpoints.latest(outputs.best_path(path))
            self._progress = reading.local_path(options.ckpt_path) if options.ckpt_path else given
            resume = bool(given) and (resume or path.resolve() in given.parents)
            if options.resume and not options.ckpt_path:
                rank_zero_info(f"{path} has no checkpoint yet, so the run starts from the beginning.")
        kept = options.clone()
        for name in _ONE_RUN_ONLY:
            kept.pop(name, None)
        saved = self._parser(command).dump(kept, skip_none=False, skip_validation=True)
        has_progress = resume if command == "fit" else command == "predict" and (path / "predictions.partial").exists()
        self._continues = bool(options.resume and has_progress)
        if self._continues:
            resuming.require_same_settings(path, command, saved)
        self.folder = outputs.RunFolder(path, command, saved, resume=resume, overwrite=options.overwrite)
        self._claims.callback(self.folder.release)

    @override
    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        given, path = self._get(self.config_init, "trainer"), self.folder.path
        callbacks, start = _as_list(given.callbacks), reading.local_path(self.options.ckpt_path)
        self._report = self.report()
        ours: list[Callback] = [reading.CheckpointCheck(start, str(self.subcommand))] if start else []
        ours += [self._report, self.folder]
        if self.subcommand == "fit" and not given.fast_dev_run and (monitored := best.monitored(callbacks)):
            self.folder.best = best.BestCheckpoint(outputs.best_path(path), *monitored, resume=self.folder.resume)
            ours.append(self.folder.best)
        for callback in callbacks:
            if isinstance(callback, ModelCheckpoint):
                outputs.place_snapshots(callback, path)
        if given.enable_progress_bar is not False and not any(isinstance(one, ProgressBar) for one in callbacks):
            ours.append(TQDMProgressBar())  # Rich's shows nothing in a log file
        if self.subcommand == "predict":
            ours += self.predict_callbacks()
        elif self.subcommand != "fit":
            ours.append(_EndOnSigterm())
        if self.subcommand == "fit" and given.enable_checkpointing is not False and not given.fast_dev_run:
            every, needs_scores = self.options.save_every_n_steps, self.folder.best is not None
            ours.append(
                last := checkpoints.LastCheckpoint(outputs.checkpoint_path(path), every, needs_scores=needs_scores)
            )
            callbacks.insert(0, LambdaCallback(on_train_end=last.save_early_stop))  # Lightning calls `last` last
        elif given.enable_checkpointing is None and self.subcommand != "fit":
            kwargs["enable_checkpointing"] = False
        if given.logger is not False:
            loggers = [] if given.logger is True else _as_list(given.logger)
            missing = [kind for kind in _LOGGERS if not any(isinstance(logger, kind) for logger in loggers)]
            kwargs["logger"] = [*loggers, *(kind(path / "logs", _LOGGERS[kind]) for kind in missing)]
        if given.max_steps == -1 and given.max_epochs is None and given.max_time is None:
            kwargs["max_epochs"] = _EPOCHS
        kwargs["default_root_dir"] = given.default_root_dir or path
        trainer = super().instantiate_trainer(callbacks=[*callbacks, *ours], **kwargs)
        self._adjust_strategy(trainer.strategy)
        return trainer

    def _adjust_strategy(self, strategy: Any) -> None:
        if spawns_ranks(strategy):
            if self.subcommand != "predict":
                raise RecipeError(_SPAWNED)
            rank_zero_warn(f"`metrics.json` will have no scores or rates. {_SPAWNED}")
        if type(strategy.checkpoint_io) is TorchCheckpointIO:
            strategy.checkpoint_io = HPUCheckpointIO()  # atomic, and any device reads it
        is_from_folder = self.subcommand != "fit" and self._progress is not None and self._progress.is_dir()
        if is_from_folder and type(strategy.checkpoint_io) is HPUCheckpointIO:
            strategy.checkpoint_io = reading.WholeWeightsIO()
        if self.options.get("trainer.strategy.init_args.gaudi_config") is None:  # it may equal the default
            use_default_switches(strategy, self.switches())

    @override
    def _run_subcommand(self, subcommand: str) -> None:
        trainer, arguments = self.trainer, self._prepare_subcommand_kwargs(subcommand)
        self.prepare_data(subcommand)
        arguments |= {"predict": {"return_predictions": False}, "fit": {}}.get(subcommand, {"verbose": False})
        getattr(trainer, subcommand)(**arguments)
        is_stale = subcommand == "fit" and self._report.validated_step != trainer.global_step
        if is_stale and checkpoints.validates(trainer, self.datamodule):
            trainer.validate(self.model, self.datamodule, verbose=False)
        if self.folder.best:
            self._report.describe_best(trainer, self.folder.best)
        if trainer.is_global_zero:
            metrics = {"preset": self.options.preset} if self.preset else {}
            metrics |= self._report.metrics(trainer, self.preset)
            self.folder.write_metrics(metrics)
            print(f"\n{table(metrics)}\nResults are in {self.folder.path}")

    def prepare_data(self, stage: str) -> None:
        """Before other ranks start and the model loads, so that a bad file is named at once, and only once."""
        self.trainer.strategy.connect(self.model)
        self.datamodule.trainer = self.trainer
        data, folder, path = self.datamodule, self.folder.path, self.options.ckpt_path
        checkpoint = reading.read_header(self._progress)
        is_text = isinstance(data, TextDataModule)
        if state := checkpoint.get(type(data).__qualname__):
            data.load_state_dict(state)
        data.setup(stage)
        if is_text and self._continues and stage == "fit":
            resuming.require_same_training_data(folder, checkpoint, data)
        elif is_text and self._continues:
            resuming.require_same_job(folder, describe_job(self.model, data, path), data)


def _as_list(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [] if given is None else [given]


class _EndOnSigterm(Callback):
    """Ends an evaluation after the same batch on every rank. It has nothing to save."""

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._has_sigterm = defer_sigterm(trainer)

    @override
    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        if self._has_sigterm():
            raise SIGTERMException

    on_test_batch_end = on_validation_batch_end
