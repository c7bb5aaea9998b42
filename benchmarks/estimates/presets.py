"""Every published preset at full size through `estimate`, as the table in docs/estimates.md."""

import json
import tempfile
from pathlib import Path
from typing import Any

import lightning_hpu_recipes
from lightning_hpu.diagnostics.estimate import Estimate
from lightning_hpu_recipes.common.cli.presets import read_presets

from . import architectures
from .counting import estimate

PRESETS = {
    name: (path.parent.name, preset)
    for path in sorted(Path(lightning_hpu_recipes.__file__).parent.glob("*/presets.yaml"))
    for name, preset in read_presets(path).items()
    if preset.source
}
HEADER = (
    "| Preset | Cards | GB per card | Unit | Estimate for Gaudi 2 | Its range | Published for Gaudi 2 |\n"
    + "|---" * 7
    + "|"
)


def estimated(name: str, folder: Path, *more: str, **variables: str) -> Estimate:
    """In lazy mode, as the published runs were, on stand-in data of the full length."""
    recipe, preset = PRESETS[name]
    options = preset.options
    command = "predict" if "model.tensor_parallel" in options or "model.num_inference_steps" in options else "fit"
    words = [command, "--preset", name, "--trainer.accelerator=hpu", *_stand_ins(recipe, command, options, folder)]
    environment = {"PT_HPU_LAZY_MODE": "1", "PT_HPU_ENABLE_LAZY_COLLECTIVES": "true", **variables}
    return estimate(f"lightning_hpu_recipes.{recipe}", *words, *more, **environment)


def _stand_ins(recipe: str, command: str, options: dict[str, Any], folder: Path) -> list[str]:
    data, batch = folder / "data.jsonl", options["data.batch_size"]
    cards = options["trainer.devices"] * options.get("trainer.num_nodes", 1)
    count = batch if command == "predict" else 3 * batch * cards * options.get("trainer.accumulate_grad_batches", 1)
    words = [
        f"--data.{'train' if command == 'fit' else 'predict'}_file={data}",
        *["--data.hold_out=0"] * (command == "fit"),
    ]
    if recipe == "bert":
        data.write_text((json.dumps({"text": "a " * 512}) + "\n") * count, encoding="utf-8")
        return [*words, "--data.tokenizer_name_or_path=google-bert/bert-base-uncased", "--data.vocab_size=null"]
    architectures.write(options["model.model_name_or_path"].rpartition("/")[2], folder / "model")
    words.append(f"--model.model_name_or_path={folder / 'model'}")
    if recipe == "stable_diffusion":
        if command == "fit":  # on the digits
            return words[1:]
        record = {"prompt": "a"}
    elif recipe == "t5":
        record = {"article": "a " * 1024, "highlights": "a " * 128}
        words.append("--data.tokenizer_name_or_path=google-t5/t5-small")
    elif command == "fit":
        record = {"text": "a " * (options["data.max_length"] - 3)}
    else:
        record = {options.get("data.prompt_column", "prompt"): "a " * options.get("data.max_input_tokens", 5)}
        words.append("--data.prompt=null")
    data.write_text((json.dumps(record) + "\n") * count, encoding="utf-8")
    return words


def table_row(name: str, result: Estimate) -> str:
    options, card = (preset := PRESETS[name][1]).options, result.for_card("gaudi2")
    batch, samples = options["data.batch_size"], result.samples_per_step
    new_tokens = batch * options.get("model.max_new_tokens", 0) / result.devices
    units = {
        "samples_per_second": ("samples/s", lambda seconds: samples / seconds),
        "tokens_per_second": ("tokens/s", lambda seconds: samples * options["data.max_length"] / seconds),
        "tokens_per_second_per_device": ("tokens/s per card", lambda seconds: new_tokens / seconds),
        "latency_seconds": ("s", lambda seconds: seconds),
        "seconds_per_image": ("s/image", lambda seconds: seconds / batch),
    }
    key = next(iter(preset.published), "tokens_per_second_per_device" if new_tokens else "seconds_per_image")
    (unit, convert), published = units[key], preset.published.get(key, {}).get("gaudi2")
    ends = " to ".join(map(rounded, sorted(map(convert, card["step_seconds_range"]))))
    memory, likely = f"{card['memory_bytes'] / 2**30:.0f}", rounded(convert(card["step_seconds"]))
    cells = f"`{name}`", str(result.devices), memory, unit, likely, ends, f"{published:,g}" if published else ""
    return f"| {' | '.join(cells)} |"


def rounded(value: float, digits: int = 2) -> str:
    return f"{float(f'{value:.{digits}g}'):,g}"


if __name__ == "__main__":
    print(HEADER)
    for preset_name in PRESETS:
        with tempfile.TemporaryDirectory() as scratch:
            print(table_row(preset_name, estimated(preset_name, Path(scratch))), flush=True)
