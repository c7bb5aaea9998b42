"""The first screen of `--help`, and what to say about an option that is misspelt or out of place."""

import difflib
import re
import textwrap
from collections.abc import Collection, Iterable
from itertools import accumulate

from lightning.pytorch.utilities import rank_zero_warn

from ..data.formats import NESTING_LIMIT

_MAIN_OPTIONS = {
    "model.model_name_or_path": "a model's folder, or its name on the hub",
    "data.train_file": "a file, a folder or a pattern; by default, an embedded example",
    "data.validation_file": "by default, a part of the training data",
    "data.predict_file": "the inputs",
    "data.prompt": "one input, in place of a file",
    "data.dataset_name": "a hub data set, in place of files",
    "data.text_column": "the column to read",
    "data.batch_size": "samples per device",
    "model.learning_rate": "the peak rate of AdamW",
    "model.lora_rank": "train adapters of this rank, and nothing else",
    "model.max_new_tokens": "the longest text to write",
    "trainer.max_steps": "when to stop; by default, after 3 epochs",
    "trainer.devices": "how many cards to use",
    "trainer.precision": "32-true, bf16-mixed, bf16-true, 16-mixed or fp8",
    "output_dir": "where the results go; by default, a new folder in runs/",
    "resume": "go on with the run in --output_dir",
    "emulate": "use so many emulated cards; see also --lazy, --eager and --gaudi-config",
}
_TRAINING = """model.learning_rate model.weight_decay model.warmup_steps model.lr_schedule model.gradient_checkpointing
    model.lora_dropout model.merge_lora model.snr_gamma data.caption_dropout data.random_crop data.random_flip
    data.cache_latents data.cache_text data.streaming save_every_n_steps trainer.max_steps trainer.max_epochs
    trainer.accumulate_grad_batches"""
_PREDICTING = """data.predict_file data.prompt data.prompts data.max_input_tokens data.chat_template
    data.images_per_prompt data.negative_prompt_column model.latency_runs model.ignore_eos model.bucket_size
    model.stop"""
_COMMANDS = {
    **dict.fromkeys(_TRAINING.split(), ("fit",)),
    **dict.fromkeys(_PREDICTING.split(), ("predict",)),
    **dict.fromkeys(("data.train_file", "data.validation_file", "data.hold_out"), ("fit", "validate", "test")),
    "data.test_file": ("test",),
    "data.keep_columns": ("predict", "test"),
    "resume": ("fit", "predict"),
}


def first_screen(recipe: str, command: str, known: Collection[str], presets: Iterable[str]) -> str:
    rows = [
        f"  --{name:<26}{meaning}"
        for name, meaning in _MAIN_OPTIONS.items()
        if (name in known or name == "emulate") and command in _COMMANDS.get(name, [command])
    ]
    rows.append(
        textwrap.fill(", ".join(presets), 100, initial_indent=f"  --{'preset':<26}", subsequent_indent=" " * 30)
    )
    usage = f"usage: python -m lightning_hpu_recipes.{recipe} {command} [options]"
    return "\n".join([usage, "", "The main options:", *rows, "", "For all of them: --help | less", ""])


def typed_options(words: Iterable[str]) -> list[str]:
    return [match[1] for word in words if (match := re.match(r"--([\w.]+)\+?(=|$)", word))]


def warn_of_idle_options(command: str, typed: Iterable[str]) -> None:
    for name in typed:
        if command not in _COMMANDS.get(name, [command]):
            rank_zero_warn(f"`--{name}` has no effect on `{command}`. It is for `{_COMMANDS[name][0]}`.")


def explain(error: Exception, typed: Iterable[str], known: Collection[str]) -> str:
    for name in typed:
        if not any(f"{name}.".startswith(f"{option}.") for option in known) and name not in ("help", "print_config"):
            close = [option for option in known if option.endswith(f".{name.rpartition('.')[2]}")]
            close = close or difflib.get_close_matches(name, known, n=1)
            return f"there is no option `--{name}`. " + (f"Did you mean `--{close[0]}`?" if close else "See `--help`.")
    if max(accumulate((sign in "[{") - (sign in "]}") for sign in str(error)), default=0) > NESTING_LIMIT:
        return f"an option's value is nested more than {NESTING_LIMIT} levels deep."
    return textwrap.shorten(str(error), 400)
