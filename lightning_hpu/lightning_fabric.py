"""`lightning_hpu.fabric`, for scripts that import `lightning_fabric`."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING

from lightning_hpu._core.import_hooks import load_as

if TYPE_CHECKING:
    from lightning_hpu.fabric import *  # noqa: F403

importlib.import_module("lightning_fabric")
load_as(__name__, Path(__file__).with_name("fabric"))
