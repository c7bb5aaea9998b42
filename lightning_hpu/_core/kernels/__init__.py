"""Operators that a card refuses, gets wrong or runs slowly, replaced for hpu tensors alone."""

import os
from dataclasses import dataclass

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException

from lightning_hpu._core.kernels import (
    attention,
    autocast,
    extrema,
    foreach,
    gather,
    gelu,
    histogram,
    instance_norm,
    masked_put,
    norm,
    signals,
)

VARIABLE = "LIGHTNING_HPU_FIXES"

_library: torch.library.Library | None = None


@dataclass(frozen=True)
class Settings:
    """The choices of a `GaudiConfig`. The defaults hold where no strategy is at work."""

    fused_attention: bool = True
    safe_autocast: bool = True
    recompute_attention: bool = True


settings = Settings()


def are_wanted() -> bool:
    """Tell whether the user has left the fixes on."""
    value = os.environ.get(VARIABLE, "").strip() or "1"
    if value not in ("0", "1"):
        raise MisconfigurationException(f"{VARIABLE} is 0 for the bare card or 1 for the fixes, but it is {value!r}.")
    return value == "1"


def install() -> None:
    """Register the fixes. Call this once, after the bridge has registered its own kernels."""
    global _library
    if are_wanted():
        _library = torch.library.Library("aten", "IMPL")
        for module in (attention, extrema, foreach, gather, gelu, histogram, instance_norm, masked_put, norm, signals):
            module.register(_library)
        configure(settings)


def are_installed() -> bool:
    return _library is not None


def configure(chosen: Settings) -> None:
    global settings
    settings = chosen
    if are_installed():
        attention.is_enabled, attention.recomputes = chosen.fused_attention, chosen.recompute_attention
        autocast.choose(safe=chosen.safe_autocast)
