"""Reads a card's utilisation, power and temperature through the vendor's `habana-pyhlml`, where that is installed."""

import importlib
import os
from collections.abc import Callable
from functools import cache
from typing import Any

from lightning.fabric.utilities.rank_zero import rank_zero_warn

from lightning_hpu._core.cards import MODULE_ID, VISIBLE_MODULES
from lightning_hpu.diagnostics import cards

_ALREADY_INITIALIZED = 5  # the library's code for that error
_ON_THE_CHIP = 0  # among its sensors of temperature


def read() -> dict[str, float]:
    """Read each sensor that has not failed yet. One that fails is named in a warning."""
    readings, sensors = {}, _sensors()
    for name, sensor in list(sensors.items()):
        try:
            readings[name] = float(sensor())
        except Exception as error:
            del sensors[name]
            rank_zero_warn(f"`{name}` is no longer logged, since `habana-pyhlml` failed: {_in_words(error)}")
    return readings


@cache
def _sensors() -> dict[str, Callable[[], float]]:
    try:
        hlml = importlib.import_module("pyhlml")
        _initialize(hlml)
        card = _own_card(hlml)
    except Exception as error:
        if not (isinstance(error, ModuleNotFoundError) and error.name == "pyhlml"):
            rank_zero_warn(
                f"Utilisation, power and temperature are not logged, since `habana-pyhlml` failed: {_in_words(error)}."
                " Check the driver with `hl-smi`."
            )
        return {}
    return {
        "utilization_percent": lambda: hlml.hlmlDeviceGetUtilizationRates(card).aip,
        "power_watts": lambda: hlml.hlmlDeviceGetPowerUsage(card) / 1000,
        "temperature_celsius": lambda: hlml.hlmlDeviceGetTemperature(card, _ON_THE_CHIP),
    }


def _initialize(hlml: Any) -> None:
    try:
        hlml.hlmlInit()
    except Exception as error:
        if getattr(error, "value", None) != _ALREADY_INITIALIZED:
            raise


def _own_card(hlml: Any) -> Any:
    """Find this process's card. The library lists all of the host's, and torch calls each process's card 0."""
    found = [hlml.hlmlDeviceGetHandleByIndex(index) for index in range(hlml.hlmlDeviceGetCount())]
    # The device file comes first, since the bridge may take any free card in place of the module that was asked for.
    if (number := cards.held_number()) is not None:
        found = [card for card in found if hlml.hlmlDeviceGetMinorNumber(card) == number]
    elif modules := os.environ.get(MODULE_ID) or os.environ.get(VISIBLE_MODULES):
        found = [card for card in found if hlml.hlmlDeviceGetModuleID(card) in map(int, modules.split(","))]
    if len(found) != 1:
        raise LookupError(f"{len(found)} of its cards could be this process's")
    return found[0]


def _in_words(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"
