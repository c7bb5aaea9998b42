"""Brings a run folder that an earlier release stored up to date, as it is read.

Format 1 has no `data_version`, or has 1 there. Its data was prepared in a way that is gone: cells were stripped, and
folders were read without their subfolders. Format 2 has 2. Its llm recipe chose other labels for conversations, left
some of their columns out, and packed BLOOM's documents together. All its recipes turned CRLF within a cell into LF,
and let `datasets` guess the types in a local data set's CSV and JSON files.
"""

import json
import re
from pathlib import Path
from typing import Any

from lightning.pytorch.utilities import rank_zero_warn

FORMAT = 3  # what today's checkpoints and `predict` jobs record as their `data_version`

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


def is_outdated(stored: dict[str, Any], data: Any) -> bool:
    """Tell whether the data of a checkpoint, or of a `predict` job, was prepared in another way than today."""
    return bool((stored.get("data_version") or 1) < getattr(data, "data_version", 1))


def upgrade_checkpoint(checkpoint: dict[str, Any], data: Any) -> None:
    """Let an outdated checkpoint go on with today's samples, whose number may differ, from the same batch."""
    if not is_outdated(checkpoint, data):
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


def has_outdated_job(folder: Path, data: Any) -> bool:
    """Tell whether an earlier release read other inputs for the interrupted `predict` than today's does.

    Format 1 described its job by a digest or not at all.
    """
    path = folder / "predictions.job"
    text = path.read_text() if path.exists() else ""
    job = json.loads(text) if text.startswith("{") else {}
    is_same = job.get("data_version") == 2 and job["input"] == data.digests.get("predict")
    return not job or (is_outdated(job, data) and not is_same)


def set_predictions_aside(folder: Path, data: Any) -> None:
    """Make an outdated `predict` start again, since today's inputs may differ or have other positions."""
    partial = folder / "predictions.partial"
    if partial.exists() and partial.stat().st_size and has_outdated_job(folder, data):
        kept = partial.replace(partial.with_suffix(".earlier"))
        rank_zero_warn(
            "An earlier release began these predictions. They start again, with today's preparation of the data."
            f" That release's results are in {kept}."
        )
