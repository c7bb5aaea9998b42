"""Brings a run folder that an earlier release stored up to date, as it is read.

Format 1 has no `data_version`, or has 1 there. Its data was prepared in a way that is gone: cells were stripped, and
folders were read without their subfolders.
"""

import json
import re
from pathlib import Path
from typing import Any

from lightning.pytorch.utilities import rank_zero_warn

# For each pattern of old modules, the module that offers their classes now. The first match counts.
_MOVED_MODULES = {
    r"lightning_hpu\.(strategies\.cluster|pytorch\.plugins\.environments)": "lightning_hpu.fabric.plugins.environments",
    r"lightning_hpu\.(accelerator|checkpoint|precision|profiler|strategies(\.\w+)?)": "lightning_hpu",
    r"lightning_hpu\.callbacks\.\w+": "lightning_hpu.callbacks",
    r"(lightning_hpu_recipes\.common)\.(checkpoints|outputs|predictions|report)": r"\1.cli.\2",
}


def rename_classes(config: str) -> str:
    """Return the text of a `config.yaml` with today's path for each class that has moved."""

    def renamed(module: re.Match[str]) -> str:
        moves = (found.expand(new) for old, new in _MOVED_MODULES.items() if (found := re.fullmatch(old, module[0])))
        return next(moves, module[0])

    return re.sub(r"(?<=class_path: )[\w.]+(?=\.\w)", renamed, config)


def is_format_1(stored: dict[str, Any]) -> bool:
    """Tell whether a checkpoint, or the description of a `predict` job, is of format 1."""
    return bool(stored.get("data_version", 1) == 1)


def upgrade_checkpoint(checkpoint: dict[str, Any], data: Any) -> None:
    """Let a checkpoint of format 1 go on with today's samples, whose number may differ, from the same batch."""
    if not (is_format_1(checkpoint) and hasattr(data, "data_version")):
        return
    rank_zero_warn(
        "An earlier release began this run. It keeps its weights, optimizer and step, and goes on with today's"
        " preparation of the data. Where that differs, the rest of this epoch may repeat or skip samples."
    )
    fit_loop = checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {})
    for position in fit_loop.get("combined_loader", ()):
        position["samples"] = data.train_dataloader().state_dict()["samples"]


def previous_checkpoint(path: Path) -> Path | None:
    """Find the checkpoint that an earlier release had moved aside, if it was killed as it replaced `path`."""
    return previous if (previous := path.with_suffix(".previous")).exists() else None


def has_job_of_format_1(folder: Path) -> bool:
    """Tell whether the interrupted `predict` is of format 1, which described its job by a digest or not at all."""
    path = folder / "predictions.job"
    text = path.read_text() if path.exists() else ""
    return not text.startswith("{") or is_format_1(json.loads(text))


def set_predictions_aside(folder: Path) -> None:
    """Make an interrupted `predict` of format 1 start again, since today's inputs may have other positions."""
    partial = folder / "predictions.partial"
    if partial.exists() and partial.stat().st_size and has_job_of_format_1(folder):
        kept = partial.replace(partial.with_suffix(".earlier"))
        rank_zero_warn(
            "An earlier release began these predictions. They start again, with today's preparation of the data."
            f" That release's results are in {kept}."
        )
