from importlib.metadata import version
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.cli import LightningArgumentParser
from typing_extensions import override

from ..common.cli import RecipeCLI
from ..common.cli.report import Report
from .pictures import ImageWriter

_NOT_THE_EXAMPLE = ("preset", "ckpt_path", "model.model_name_or_path", "data.train_file", "data.dataset_name")


class ImageReport(Report):
    @override
    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_predict_end(trainer, pl_module)
        if rate := self.summary.get("samples_per_second"):
            self.summary["seconds_per_image"] = 1 / rate

    @override
    def metrics(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return super().metrics(*args, **kwargs) | {"diffusers_version": version("diffusers")}


class StableDiffusionCLI(RecipeCLI):
    @override
    def report(self) -> Report:
        return ImageReport(warmup_steps=super().report().warmup_steps)

    @override
    def predict_callbacks(self) -> list[Callback]:
        return [ImageWriter(self.folder.path, resume=self.folder.resume)]

    @override
    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        """`fit` with neither a model nor data is the example, and gets the settings with which that learns."""
        super().parse_arguments(parser, args)
        if self.config["subcommand"] == "fit" and not any(self.options[name] for name in _NOT_THE_EXAMPLE):
            self.words.append("--preset=digits")
            super().parse_arguments(parser, args)
