import itertools
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from lightning_hpu.emulator.runtime import core

from ._utils import Device, _get_device_index
from .events import Event

__all__ = ["Stream", "current_stream", "default_stream", "stream"]

_ids = itertools.count()


class Stream:
    """Work is finished when a kernel returns, so streams have nothing to order."""

    def __init__(self, device: Device = None, priority: int = 0) -> None:
        _get_device_index(device)
        self.stream_id, self.device_index = next(_ids), 0
        self.device_type = torch.autograd.DeviceType.HPU.value

    def wait_stream(self, stream: "Stream") -> None:
        pass

    def wait_event(self, event: Event) -> None:
        pass

    def record_event(self, event: Event | None = None) -> Event:
        return event or Event()

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        core.wait()


_entered = [Stream(0)]


def default_stream(device: Device = None) -> Stream:
    _get_device_index(device)
    return _entered[0]


def current_stream(device: Device = None) -> Stream:
    _get_device_index(device)
    return _entered[-1]


@contextmanager
def stream(stream: Stream | None) -> Iterator[None]:
    _entered.append(stream or _entered[-1])
    try:
        yield
    finally:
        _entered.pop()
