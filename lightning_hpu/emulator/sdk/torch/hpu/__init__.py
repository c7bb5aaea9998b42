"""`habana_frameworks.torch.hpu`, which is also `torch.hpu`."""

import os

import torch
from torch.utils.checkpoint import DefaultDeviceType

from lightning_hpu.emulator import cards
from lightning_hpu.emulator.runtime import core

from . import metrics, random  # noqa: F401
from ._utils import Device, _acquire, _get_device_index
from .events import *  # noqa: F403
from .graphs import *  # noqa: F403
from .memory import *  # noqa: F403
from .metrics import *  # noqa: F403
from .random import *  # noqa: F403
from .random import default_generators  # noqa: F401
from .streams import *  # noqa: F403


def init() -> None:
    core.acquire()
    DefaultDeviceType.set_device_type("hpu")


_lazy_init = init


def is_initialized() -> bool:
    return cards.is_acquired()


def __getattr__(name: str) -> bool:
    if name == "_initialized":  # gradient checkpointing saves the card's random state only if this is true
        return is_initialized()
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def is_available() -> bool:
    return device_count() > 0


def device_count() -> int:
    """All cards of the host, whatever HABANA_VISIBLE_MODULES says."""
    return cards.installed


def is_bf16_supported() -> bool:
    return is_available()


def is_autocast_hpu_enabled() -> bool:
    return torch.is_autocast_enabled("hpu")


def get_device_name(device: Device = None) -> str:
    _acquire(device)
    return cards.kind.name


def current_device() -> int:
    init()
    return 0


def synchronize() -> None:
    init()
    core.wait()


def set_device(device: Device) -> None:
    """Only writes HLS_MODULE_ID, and not over an existing value."""
    index = _get_device_index(device)
    visible = cards.visible_modules()
    modules = visible or list(range(cards.PER_HOST))
    if index not in modules and index > len(modules):
        raise AssertionError(f"Cannot open device {index}: the available modules are {modules}.")
    if chosen := os.environ.get("HLS_MODULE_ID"):
        if int(chosen) not in modules[: device_count()] and modules[index] != int(chosen):
            raise AssertionError(f"Module {modules[index]} differs from HLS_MODULE_ID={chosen}, which is set.")
    elif visible is None and device_count() < cards.PER_HOST:
        if index != 0:
            raise AssertionError("Without HABANA_VISIBLE_MODULES, the only supported device index is 0.")
    else:
        os.environ["HLS_MODULE_ID"] = str(modules[index])


class device:  # noqa: N801
    """A context that can only select the card that the process has."""

    def __init__(self, device: Device) -> None:
        index = _get_device_index(device)
        if index not in (0, int(os.environ.get("HLS_MODULE_ID") or -1)):
            raise AssertionError(f"Device {index} is not this process's card.")

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        pass
