"""`lightning_hpu.pytorch`, for scripts that import `pytorch_lightning`."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING

from lightning_hpu._core.import_hooks import load_as

if TYPE_CHECKING:
    from lightning_hpu.pytorch import *  # noqa: F403

importlib.import_module("pytorch_lightning")
load_as(__name__, Path(__file__).with_name("pytorch"))
