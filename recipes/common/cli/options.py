"""Where a run's options come from: a preset, a checkpoint, a resumed run, and the command line."""

import inspect
import pickle
import sys
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from typing_extensions import override

from ..errors import RecipeError
from . import outputs
from .presets import Preset, read_presets

_TRAINER_DEFAULTS = {
    "gradient_clip_val": 1.0,
    "log_every_n_steps": 10,
    "num_sanity_val_steps": -1,
    "enable_model_summary": False,
}
_GAUDI_HELP = "Also: --emulate N, --lazy, --eager and --gaudi-config F, as for `lightning-hpu run`."


class _Trainer(Trainer):
    def __init__(self, *, precision: str | int | None = None, **kwargs: Any) -> None:
        """Lightning's, whose list of precisions would keep the parser from taking ours.

        Args:
            precision: Such as 32-true, bf16-mixed, bf16-true or 16-mixed; on Gaudi also fp8.
        """
        super().__init__(precision=precision, **kwargs)  # type: ignore[arg-type]


class RecipeOptions(LightningCLI):
    """The parsing half of `RecipeCLI`. Presets are found beside the model's class, or one of its bases."""

    preset: Preset | None = None

    def __init__(
        self, model_class: type[LightningModule], data_class: type[LightningDataModule], **kwargs: Any
    ) -> None:
        homes = (Path(inspect.getfile(base)).parent for base in model_class.__mro__)
        home = next(folder for folder in homes if (folder / "presets.yaml").exists())
        self.recipe, self.presets = home.name, read_presets(home / "presets.yaml")
        self.words = list(sys.argv[1:] if kwargs.get("args") is None else kwargs["args"])
        super().__init__(
            model_class,
            data_class,
            trainer_class=_Trainer,
            trainer_defaults=_TRAINER_DEFAULTS,
            seed_everything_default=42,
            save_config_callback=None,
            auto_configure_optimizers=False,
            parser_kwargs={name: {"epilog": _GAUDI_HELP} for name in self.subcommands()},
            **kwargs,
        )

    @property
    def options(self) -> Any:
        return self.config[self.config["subcommand"]]

    @override
    def subcommands(self) -> dict[str, set[str]]:  # type: ignore[override]
        """Only the one that is asked for, since each parser takes a while to build."""
        every = LightningCLI.subcommands()
        return {name: every[name] for name in self.words[:1] if name in every} or every

    @override
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        presets = " ".join(f"{name}: {preset.about}" for name, preset in self.presets.items()).replace("%", "%%")
        parser.add_argument("--preset", choices=[*self.presets, None], help=f"Named defaults. {presets}")
        parser.add_argument("--output_dir", type=str | None, help=f"By default, a new runs/{self.recipe}-N.")
        parser.add_argument("--resume", action="store_true", help="Go on with the run in --output_dir, if it has one.")
        parser.add_argument("--overwrite", action="store_true", help="Replace an earlier run's results.")
        parser.add_argument("--save_every_n_steps", type=int, default=500, help="Optimizer steps between checkpoints.")

    @override
    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        """The preset, a checkpoint and a resumed run give defaults, in that order. The command line comes last."""
        given = self.words
        self.config = parser.parse_args([word for word in given if not word.startswith("--print_config")])
        command, options = self.config["subcommand"], self.options
        subparser = self._parser(command)
        if options.preset:
            subparser.set_defaults(self.presets[options.preset].options)
        subparser.set_defaults(_saved_options(read_checkpoint(options.ckpt_path)))
        if options.resume and not options.output_dir:
            raise RecipeError("`--resume` needs the `--output_dir` of the run to go on with.")
        if options.resume and (saved := outputs.config_path(Path(options.output_dir), command)).exists():
            at = given.index(command) + 1
            given = [*given[:at], f"--config={saved}", *given[at:]]
        self.config = parser.parse_args(given)
        self.preset = self.presets.get(self.options.preset)

    def _parse_ckpt_path(self) -> None:
        """Lightning would let the checkpoint's options overrule the command line."""


def read_checkpoint(path: str | None) -> dict[str, Any]:
    """Empty for a sharded one, which is a folder that only its strategy reads."""
    if not (path and Path(path).is_file()):
        return {}
    try:
        return dict(torch.serialization.load(path, "cpu", weights_only=True, mmap=True))
    except (RuntimeError, pickle.UnpicklingError):
        raise RecipeError(
            f"{path} is not a recipe's checkpoint. Give a Hugging Face model as `--model.model_name_or_path`."
        ) from None


def _saved_options(saved: dict[str, Any]) -> dict[str, Any]:
    parts = {"model": saved.get("hyper_parameters", {}), "data": saved.get("datamodule_hyper_parameters", {})}
    return {f"{part}.{name}": value for part in parts for name, value in parts[part].items() if name[0] != "_"}
