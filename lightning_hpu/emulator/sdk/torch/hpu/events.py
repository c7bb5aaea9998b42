from typing import Any

from lightning_hpu.emulator.runtime import core

__all__ = ["Event"]


class Event:
    """Work is finished when a kernel returns, so an event has always happened."""

    def __init__(self, enable_timing: bool = False) -> None:
        self._is_timed = enable_timing

    def record(self, stream: Any = None) -> None:
        pass

    def wait(self, stream: Any = None) -> None:
        pass

    def query(self) -> bool:
        return True

    def elapsed_time(self, end_event: "Event") -> float:
        """Always zero: time spent here says nothing about a card."""
        if not (self._is_timed and end_event._is_timed):
            raise RuntimeError("Both events must be created with enable_timing=True.")
        return 0.0

    def synchronize(self) -> None:
        core.wait()
