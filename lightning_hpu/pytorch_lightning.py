"""`lightning_hpu.pytorch`, for scripts that import `pytorch_lightning`."""

import importlib
from typing import TYPE_CHECKING

from lightning_hpu import _adapters

if TYPE_CHECKING:
    from lightning_hpu.pytorch import *  # noqa: F403

importlib.import_module("pytorch_lightning")
_adapters.load_as(__name__, "pytorch")
importlib.import_module("lightning_hpu.lightning_fabric")
