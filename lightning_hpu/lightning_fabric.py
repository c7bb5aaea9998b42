"""`lightning_hpu.fabric`, for scripts that import `lightning_fabric`."""

import importlib
from typing import TYPE_CHECKING

from lightning_hpu import _adapters

if TYPE_CHECKING:
    from lightning_hpu.fabric import *  # noqa: F403

importlib.import_module("lightning_hpu.pytorch_lightning")
_adapters.load_as(__name__, "fabric")
