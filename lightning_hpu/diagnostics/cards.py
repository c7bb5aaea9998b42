"""The sizes and rates of the cards, for `check` and `estimate` alike."""

import math
from typing import NamedTuple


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
