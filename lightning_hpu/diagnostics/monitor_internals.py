"""Tells Lightning's `ThroughputMonitor` the card's peak. Its own table of devices and precisions has no hook."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from lightning_hpu._core.patching import replace
from lightning_hpu.diagnostics import cards


def install(monitor_module: ModuleType, plugins: tuple[type[Any], ...]) -> None:
    """Have the monitor in this module know a card, and these precision plugins."""

    def product_type(stock: Callable[[Any], torch.dtype], plugin: Any) -> torch.dtype:
        return cards.product_type(plugin.precision) if isinstance(plugin, plugins) else stock(plugin)

    replace(monitor_module, "_plugin_to_compute_dtype", product_type)
    replace(monitor_module, "get_available_flops", _peak_flops)


def _peak_flops(stock: Callable[..., int | None], device: torch.device, dtype: torch.dtype | str) -> int | None:
    if device.type != "hpu":
        return stock(device, dtype)
    peak = cards.peak_flops(dtype)
    return None if peak is None else int(peak)
