from typing import Any

from lightning_hpu.emulator.runtime import core

__all__ = ["Event"]


class Event:
    """Work is finished when a kernel returns, so an event has always happened. It cannot be timed."""

    def __init__(self, enable_timing: bool = False) -> None:
        pass

    def record(self, stream: Any = None) -> None:
        pass

    def wait(self, stream: Any = None) -> None:
        pass

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        core.wait()
