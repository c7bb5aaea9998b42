"""The accelerator, on which the Trainer's builds."""

from typing import Any

import torch
from typing_extensions import override

from lightning_hpu._core import bridge, cards
from lightning_hpu._core.layers import fp8
from lightning_hpu.diagnostics import sensors

from ._lightning import Accelerator, MisconfigurationException

__all__ = ["HPUAccelerator"]


class HPUAccelerator(Accelerator):
    """Intel Gaudi cards. `devices` is a count, `"auto"`, `-1`, or a list of module ids."""

    @staticmethod
    @override
    def name() -> str:
        return "hpu"

    @staticmethod
    @override
    def is_available() -> bool:
        return cards.is_available()

    @staticmethod
    @override
    def auto_device_count() -> int:
        return cards.available_count()

    @staticmethod
    @override
    def parse_devices(devices: Any) -> int | list[int]:
        return cards.parse_devices(devices)

    @staticmethod
    @override
    def get_parallel_devices(devices: int | list[int]) -> list[torch.device]:
        return [cards.CARD] * (devices if isinstance(devices, int) else len(devices))

    @staticmethod
    def get_device_name() -> str:
        """Return a name such as `GAUDI2`, or an empty one without a card. This acquires the card."""
        return str(bridge.hpu().get_device_name()) if cards.is_available() else ""

    @staticmethod
    def is_lazy() -> bool:
        return bridge.is_installed() and bridge.is_lazy()

    @staticmethod
    def is_fp8_available() -> tuple[bool, str]:
        """Return the answer and its reason, as lightning-habana did. This acquires a card."""
        reason = fp8.unavailable_because()
        return reason is None, reason or ""

    @override
    def setup_device(self, device: torch.device) -> None:
        if cards.with_index(device) != cards.CARD:
            raise MisconfigurationException(f"Each process calls its card hpu:0, but the strategy has {device}.")
        cards.acquire()

    def get_device_stats(self, device: torch.device | str | int) -> dict[str, Any]:
        """Return the statistics of the memory and, with `habana-pyhlml`, the utilisation, power and temperature."""
        return {**bridge.hpu().memory_stats(), **sensors.read()}

    @override
    def teardown(self) -> None:
        """Do nothing, since the bridge holds the card until the process ends."""

    @classmethod
    @override
    def register_accelerators(cls, accelerator_registry: Any) -> None:
        accelerator_registry.register(cls.name(), cls, description="Intel Gaudi", override=True)
