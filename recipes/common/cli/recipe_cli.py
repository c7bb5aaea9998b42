"""The command line of the recipes."""

import signal
import sys
import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar, TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.utilities import rank_zero_info, rank_zero_only
from lightning.pytorch.utilities.exceptions import SIGTERMException
from typing_extensions import override

from lightning_hpu import GaudiConfig, HPUCheckpointIO
from lightning_hpu.utilities import defer_sigterm, restart_with_gaudi_settings, use_default_switches

from .. import models
from ..data import TextDataModule
from ..errors import RecipeError
from . import checkpoints, claims, outputs, resuming
from .options import RecipeOptions
from .predictions import PredictionWriter, describe_job
from .report import Report, table

_EPOCHS = 3
_ONE_RUN_ONLY = ("resume", "overwrite", "ckpt_path", "output_dir", "config")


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
        resume = options.resume
        if command == "fit":
            if resume and not options.ckpt_path and (found := checkpoints.latest(outputs.checkpoint_path(path))):
                checkpoints.require_intact(found)
                options.ckpt_path = str(found)
            given = options.ckpt_path and Path(options.ckpt_path).resolve()
            resume = bool(given) and (resume or path.resolve() in given.parents)
            if options.resume and not resume:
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
        callbacks = given.callbacks if isinstance(given.callbacks, list) else list(filter(None, [given.callbacks]))
        self._report = self.report()
        ours: list[Callback] = [self._report, self.folder]
        if given.enable_progress_bar is not False and not any(isinstance(one, ProgressBar) for one in callbacks):
            ours.append(TQDMProgressBar())  # Rich's shows nothing in a log file
        if self.subcommand == "predict":
            ours += self.predict_callbacks()
        elif self.subcommand != "fit":
            ours.append(_EndOnSigterm())
        if self.subcommand == "fit" and given.enable_checkpointing is not False and not given.fast_dev_run:
            ours.append(checkpoints.LastCheckpoint(outputs.checkpoint_path(path), self.options.save_every_n_steps))
        elif given.enable_checkpointing is None and self.subcommand != "fit":
            kwargs["enable_checkpointing"] = False
        if given.logger in (None, True):
            kwargs["logger"] = [CSVLogger(path / "logs", "csv"), TensorBoardLogger(path / "logs", "tensorboard")]
        if given.max_steps == -1 and given.max_epochs is None and given.max_time is None:
            kwargs["max_epochs"] = _EPOCHS
        kwargs["default_root_dir"] = given.default_root_dir or path
        trainer = super().instantiate_trainer(callbacks=[*callbacks, *ours], **kwargs)
        self._adjust_strategy(trainer.strategy)
        return trainer

    def _adjust_strategy(self, strategy: Any) -> None:
        if type(strategy.checkpoint_io) is TorchCheckpointIO:
            strategy.checkpoint_io = HPUCheckpointIO()  # atomic, and any device reads it
        if self.options.get("trainer.strategy.init_args.gaudi_config") is None:  # it may equal the default
            use_default_switches(strategy, self.switches())

    @override
    def _run_subcommand(self, subcommand: str) -> None:
        trainer, arguments = self.trainer, self._prepare_subcommand_kwargs(subcommand)
        self.prepare_data(subcommand)
        arguments |= {"predict": {"return_predictions": False}, "fit": {}}.get(subcommand, {"verbose": False})
        getattr(trainer, subcommand)(**arguments)
        is_stale = subcommand == "fit" and self._report.validated_step != trainer.global_step
        if is_stale and trainer.enable_validation and self.datamodule.val_dataloader():
            trainer.validate(self.model, self.datamodule, verbose=False)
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
        checkpoint = checkpoints.read_checkpoint(path)
        is_text = isinstance(data, TextDataModule)
        if state := checkpoint.get(type(data).__qualname__):
            data.load_state_dict(state)
        data.setup(stage)
        if is_text and self._continues and stage == "fit":
            resuming.require_same_training_data(folder, checkpoint, data.digests.get("train"))
        elif is_text and self._continues:
            resuming.require_same_job(folder, describe_job(self.model, data, path))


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
