"""Undoes what importing DeepSpeed does to a process on Gaudi, since Transformers imports it merely to save a model.

Its HPU accelerator turns on PyTorch's deterministic algorithms, for which a card compiles every graph anew, and sets
variables of the bridge.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.fabric.utilities.rank_zero import rank_zero_info

from lightning_hpu._core.import_hooks import around_import

_SETTINGS: Any = torch.utils.deterministic


def contain() -> None:
    """Keep the settings across DeepSpeed's import. Call this once, as the plugin is imported."""
    around_import("deepspeed", _keeping_settings)
    # The state before an earlier import is lost. But only DeepSpeed turns the filling of new tensors off.
    came_first = "deepspeed.accelerator.hpu_accelerator" in sys.modules and not _SETTINGS.fill_uninitialized_memory
    if came_first and torch.are_deterministic_algorithms_enabled():
        _restore(enabled=False, warn_only=False, fill=True)
        rank_zero_info(
            "Importing DeepSpeed had turned on deterministic algorithms, and they are off again. To have them, turn"
            " them on after `import lightning_hpu`, as `Trainer(deterministic=True)` does."
        )


@contextmanager
def _keeping_settings() -> Iterator[None]:
    enabled, fill = torch.are_deterministic_algorithms_enabled(), _SETTINGS.fill_uninitialized_memory
    warn_only, variables = torch.is_deterministic_algorithms_warn_only_enabled(), set(os.environ)
    try:
        yield
    finally:
        _restore(enabled=enabled, warn_only=warn_only, fill=fill)
        for name in os.environ.keys() - variables:
            if name.startswith("PT_HPU_"):
                del os.environ[name]


def _restore(*, enabled: bool, warn_only: bool, fill: bool) -> None:
    torch.use_deterministic_algorithms(enabled, warn_only=warn_only)
    _SETTINGS.fill_uninitialized_memory = fill
