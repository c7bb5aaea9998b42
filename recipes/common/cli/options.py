"""Where a run's options come from: a preset, a checkpoint, a resumed run, and the command line."""

import inspect
import sys
from argparse import ArgumentError
from pathlib import Path
from typing import Any

import jsonargparse
import yaml
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from typing_extensions import override

from .. import migration
from ..arguments import check_numbers
from ..data.formats import NESTING_LIMIT
from ..errors import RecipeError
from . import outputs, reading, usage
from .presets import Preset, read_presets

_TRAINER_DEFAULTS = {
    "gradient_clip_val": 1.0,
    "log_every_n_steps": 10,
    "num_sanity_val_steps": -1,
    "enable_model_summary": False,
}
_GAUDI_HELP = "Also: --emulate N, --lazy, --eager, --recommended and --gaudi-config F, as for `lightning-hpu run`."
_INPUTS = {"fit": ["train"], "validate": ["train", "validation"], "test": ["train", "validation", "test"]}
_SOURCES = ("data.dataset_name", "data.prompt", "data.train_split", "data.validation_split", "data.test_split")
_NAME_A_MODEL = ("model", "model.model_name_or_path", "model.lora_weights", "config", "ckpt_path", "resume")
_MODE = "yaml_keeping_text"


def _load_value(text: str) -> Any:
    """Parse a config file or an option's value. A text such as `# a` or `~`, which is nothing to YAML, stays."""
    try:
        value = jsonargparse.get_loader("yaml")(migration.rename_classes(text))
    except RecursionError:
        sys.exit(f"error: an option's value is nested more than {NESTING_LIMIT} levels deep.")  # past the parser
    return text if value is None and text.strip() != "null" else value


jsonargparse.set_loader(_MODE, _load_value, exceptions=(yaml.YAMLError,))
jsonargparse.set_dumper(_MODE, lambda options: yaml.safe_dump(options, allow_unicode=True, sort_keys=False))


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
        parsing: dict[str, Any] = {"parser_mode": _MODE, "exit_on_error": False}
        super().__init__(
            model_class,
            data_class,
            trainer_class=_Trainer,
            trainer_defaults=_TRAINER_DEFAULTS,
            seed_everything_default=42,
            save_config_callback=None,
            auto_configure_optimizers=False,
            parser_kwargs=parsing | {name: {**parsing, "epilog": _GAUDI_HELP} for name in self.subcommands()},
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
        command = next((word for word in self.words if word in LightningCLI.subcommands()), None)
        if command is None:
            print(
                f"usage: python -m lightning_hpu_recipes.{self.recipe} {{fit,validate,test,predict}} [--help] [options]"
            )
            sys.exit(0 if {"-h", "--help"} & set(self.words) else 2)
        known, typed = list(self._parser(command).get_defaults().keys()), usage.typed_options(self.words)
        if {"-h", "--help"} & set(self.words):
            print(usage.first_screen(self.recipe, command, known, self.presets))
            if sys.stdout.isatty():  # where the full list would scroll that away
                sys.exit(0)
        try:
            self._parse(parser, command)
        except ArgumentError as error:
            sys.exit(f"error: {usage.explain(error, typed, known)}")
        usage.warn_of_idle_options(command, typed)
        self._check_numbers()
        if command != "fit" and set(typed).isdisjoint(_NAME_A_MODEL):
            self._refuse_default_model(command)

    def _parse(self, parser: LightningArgumentParser, command: str) -> None:
        """The preset, a checkpoint and a resumed run give defaults, in that order. The command line comes last."""
        given, subparser = self.words, self._parser(command)
        self.config = parser.parse_args([word for word in given if not word.startswith("--print_config")])
        options = self.options
        inputs = [f"data.{split}_file" for split in _INPUTS.get(command, ["predict"])]
        has_own_input = any(options.get(name) for name in (*inputs, "data.dataset_name", "data.prompt", "data.prompts"))
        if options.preset:
            defaults = self.presets[options.preset].options
            subparser.set_defaults({k: v for k, v in defaults.items() if not (has_own_input and k in _SOURCES)})
        subparser.set_defaults(_saved_options(reading.read_header(reading.local_path(options.ckpt_path))))
        if options.resume and not options.output_dir:
            raise RecipeError("`--resume` needs the `--output_dir` of the run to go on with.")
        if options.resume and (saved := outputs.config_path(Path(options.output_dir).expanduser(), command)).exists():
            at = given.index(command) + 1
            given = [*given[:at], f"--config={saved}", *given[at:]]
        self.config = parser.parse_args(given)
        for name in ("trainer.callbacks", "trainer.logger", "trainer.plugins"):
            self.options[name] = _without_repeats(self.options[name], options[name])
        self.preset = self.presets.get(self.options.preset)

    def _refuse_default_model(self, command: str) -> None:
        """Keep another model's results out of a trained model's folder, where they would pass for its own."""
        folder = self.options.output_dir
        if folder and "model.model_name_or_path" in self.options and (Path(folder).expanduser() / "model").is_dir():
            raise RecipeError(
                f"{folder} holds a trained model, but `{command}` would use the default one. Say which to use, as"
                f" with `--model.model_name_or_path {Path(folder, 'model')}` or `--ckpt_path`."
            )

    def _check_numbers(self) -> None:
        """Those of the model and the data are checked by their classes."""
        options = self.options
        check_numbers({"seed_everything": options.seed_everything, "trainer": vars(options.trainer)})
        if options.trainer.accumulate_grad_batches < 1 or min(options.save_every_n_steps, options.seed_everything) < 0:
            raise RecipeError(
                "`--trainer.accumulate_grad_batches` is at least 1; `--save_every_n_steps` and `--seed_everything` are"
                " at least 0."
            )

    def _parse_ckpt_path(self) -> None:
        """Lightning would let the checkpoint's options overrule the command line."""


def _without_repeats(joined: Any, given: Any) -> Any:
    """Drop the saved entries of a list for which the command line, as it is repeated to resume, adds the same class."""
    if not (isinstance(joined, list) and isinstance(given, list)):
        return joined
    count, classes = len(joined) - len(given), {entry.class_path for entry in given}
    return [entry for at, entry in enumerate(joined) if at >= count or entry.class_path not in classes]


def _saved_options(saved: dict[str, Any]) -> dict[str, Any]:
    parts = {"model": saved.get("hyper_parameters", {}), "data": saved.get("datamodule_hyper_parameters", {})}
    return {f"{part}.{name}": value for part in parts for name, value in parts[part].items() if name[0] != "_"}
