import torch

from lightning_hpu.emulator import cards
from lightning_hpu.emulator.runtime import core

Device = torch.device | str | int | None


def _get_device_index(device: Device, optional: bool = True) -> int:
    """Without an index this asks for the current device, which acquires a card."""
    if isinstance(device, str):
        device = torch.device(device)
    if isinstance(device, torch.device):
        if device.type != "hpu":
            raise ValueError(f"Expected a hpu device, but got {device}.")
        device = device.index
    if device is None:
        core.acquire()
        return 0
    return device


def _acquire(device: Device) -> None:
    core.acquire()
    if not 0 <= _get_device_index(device) < cards.installed:
        raise AssertionError("Invalid device id")
