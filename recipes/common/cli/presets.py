"""Named settings, from the `presets.yaml` beside a recipe."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml


@dataclass(frozen=True)
class Preset:
    about: str
    """One line for `--help`. It says what the source leaves open and the preset chose."""
    options: dict[str, Any]
    """Defaults for the command line, such as `data.batch_size: 32`."""
    switches: dict[str, dict[str, Any]] = field(default_factory=dict)
    """What the published set-up fixes, for `lazy` or `eager` mode. It overrides `GaudiConfig.recommended()`."""
    source: str | None = None
    published: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Other people's figures, by metric and then by device: `samples_per_second: {gaudi2: 1580.2}`."""


def read_presets(path: Path) -> dict[str, Preset]:
    return {name: Preset(**entry) for name, entry in yaml.safe_load(path.read_text(encoding="utf-8")).items()}
