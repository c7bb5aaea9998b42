from typing import Any

import torch

from lightning_hpu.emulator.runtime import core

__all__ = ["Event"]


class Event(torch.Event):
    """Work is finished when a kernel returns, so an event has always happened.

    As in the bridge of 2026, it is a `torch.Event`. In 1.19 it is not, and `torch.Stream` misreads it.
    """

    def __new__(cls, enable_timing: bool = False) -> "Event":
        return super().__new__(cls, torch.device("hpu", 0))

    def __init__(self, enable_timing: bool = False) -> None:
        self._is_timed = enable_timing

    def record(self, stream: Any = None) -> None:
        pass

    def wait(self, stream: Any = None) -> None:
        pass

    def query(self) -> bool:
        return True

    def elapsed_time(self, end_event: Any) -> float:
        """Always zero: time spent here says nothing about a card."""
        if not (self._is_timed and end_event._is_timed):
            raise RuntimeError("Both events must be created with enable_timing=True.")
        return 0.0

    def synchronize(self) -> None:
        core.wait()
