"""The sizes and rates of the cards, and which of them this process holds."""

import math
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

from lightning_hpu._core import bridge


class Card(NamedTuple):
    """A card's usable memory, and its rates per second from Intel's data sheets, where an estimate needs them."""

    name: str
    memory_bytes: int
    flops_16: float = math.nan
    flops_8: float = math.nan
    memory_rate: float = math.nan
    link_rate: float = math.nan


CARDS = {
    "gaudi1": Card("Gaudi 1", 32 * 2**30),
    "gaudi2": Card("Gaudi 2", int(94.6 * 2**30), 432e12, 865e12, 2.46e12, 37.5e9),  # sold as 96 GB
    "gaudi3": Card("Gaudi 3", 128 * 2**30, 1678e12, 1678e12, 3.7e12, 75e9),
}

_DEVICE_FILE = re.compile(r"/dev/accel/accel(\d+)")


def held_number() -> int | None:
    """Return the driver's number for the card that this process holds, from the device file that it has open."""
    for link in Path("/proc/self/fd").glob("*"):
        with suppress(OSError):  # it has been closed meanwhile
            if match := _DEVICE_FILE.fullmatch(os.readlink(link)):
                return int(match[1])
    return None


def peak_flops(dtype: torch.dtype | str) -> float | None:
    """Return the FLOPs per second that the hardware in this process's hands is rated for, if they are published."""
    card = None if held_number() is None else CARDS.get(bridge.hpu().get_device_name().lower())
    if card is None:
        return None
    peaks = {torch.bfloat16: card.flops_16, torch.float16: card.flops_16, torch.float8_e4m3fn: card.flops_8}
    return next((peak for kind, peak in peaks.items() if kind == dtype and math.isfinite(peak)), None)


def product_type(precision: str) -> torch.dtype:
    """Return the type in which a run of this precision computes its matrix products."""
    kinds = {"fp8": torch.float8_e4m3fn, "bf16": torch.bfloat16, "16": torch.float16}
    return kinds.get(precision.partition("-")[0], torch.float32)
