"""Finds the cards, and gives each process its own."""

import itertools
import os
import signal
import threading
import time
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.fabric.utilities.types import _DEVICE
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from typing_extensions import override

from lightning_hpu import bridge

CARD = torch.device("hpu", 0)  # a process drives one card, and always calls it 0
MODULE_ID = "HLS_MODULE_ID"
VISIBLE_MODULES = "HABANA_VISIBLE_MODULES"

_ACQUIRE_SECONDS, _RETRY_SECONDS = 10.0, 0.5
_HABANA_PCI_VENDOR = "0x1da3"
_NO_CARD = (
    "The Gaudi bridge is installed but finds no card. Check the driver with `hl-smi`, and start containers with"
    ' `--runtime=habana -e HABANA_VISIBLE_DEVICES=all`. To run on the CPU, pass `accelerator="cpu"`.'
)


class HPUAccelerator(Accelerator):
    """Intel Gaudi cards. `Trainer(devices=...)` is a count, `"auto"`, `-1`, or a list of module ids."""

    # The list given as `devices`, if it was one. Every rank's torch device is `hpu:0`, so that cannot carry it.
    _modules: list[int] | None = None

    @staticmethod
    @override
    def name() -> str:
        return "hpu"

    @staticmethod
    @override
    def is_available() -> bool:
        try:
            return bridge.card_count() > 0
        except MisconfigurationException:
            return False

    @staticmethod
    @override
    def auto_device_count() -> int:
        if not HPUAccelerator.is_available():
            return 0
        visible = _visible_modules()
        return bridge.card_count() if visible is None else min(len(visible), bridge.card_count())

    @staticmethod
    @override
    def parse_devices(devices: Any) -> int | list[int]:
        available = HPUAccelerator.auto_device_count()
        wanted = _parse(devices)
        if wanted == -1:
            return available
        visible = _visible_modules()
        count = wanted if isinstance(wanted, int) else len(wanted)
        if count > available:
            source = "this host has" if visible is None else f"{VISIBLE_MODULES}={os.environ[VISIBLE_MODULES]} allows"
            raise MisconfigurationException(
                f"`devices={devices!r}` asks for {count} cards, but {source} {available}. Ask for fewer."
            )
        if isinstance(wanted, list) and not set(wanted) <= set(allowed := visible or range(available)):
            raise MisconfigurationException(
                f"`devices={devices!r}` lists module ids, and the available ones are {list(allowed)}. If this host"
                f" numbers its modules otherwise (see `hl-smi -Q module_id -f csv`), list them in {VISIBLE_MODULES}."
            )
        return wanted

    @staticmethod
    @override
    def get_parallel_devices(devices: int | list[int]) -> list[torch.device]:
        return [CARD] * (devices if isinstance(devices, int) else len(devices))

    @staticmethod
    def get_device_name() -> str:
        """Such as `GAUDI2`, or empty without a card. This acquires one."""
        return str(bridge.hpu().get_device_name()) if HPUAccelerator.is_available() else ""

    @staticmethod
    def is_lazy() -> bool:
        return bridge.is_installed() and bridge.is_lazy()

    @staticmethod
    def is_fp8_available() -> tuple[bool, str]:
        """The answer and its reason, as lightning-habana gave them."""
        return False, "FP8 is not offered yet."

    def _choose_card(self, local_rank: int, local_size: int) -> None:
        """Point the bridge at this rank's module, before anything acquires a card."""
        current = os.environ.get(MODULE_ID)
        if self._modules is not None:
            module = str(self._modules[local_rank])
            if bridge.hpu().is_initialized() and module != current:
                raise MisconfigurationException(
                    f"`devices={self._modules}` asks for module {module}, but this process already holds a card and"
                    f" cannot change it. Use no hpu tensor before the Trainer runs, or set {VISIBLE_MODULES}."
                )
            os.environ[MODULE_ID] = module
        elif current is None and local_size > 1 and not bridge.hpu().is_initialized():
            visible = _visible_modules()
            os.environ[MODULE_ID] = str(local_rank if visible is None else visible[local_rank])

    @override
    def setup_device(self, device: torch.device) -> None:
        if device.type != "hpu" or device.index:
            raise MisconfigurationException(f"Each process calls its card hpu:0, but the strategy has {device}.")
        # Without this variable the bridge swaps a busy module for any free one, and the user named this one.
        pin = self._modules is not None and VISIBLE_MODULES not in os.environ
        if pin:
            os.environ[VISIBLE_MODULES] = os.environ[MODULE_ID]
        try:
            _acquire()
        except RuntimeError as error:
            card = f"Gaudi module {os.environ[MODULE_ID]}" if MODULE_ID in os.environ else "any Gaudi card"
            raise RuntimeError(
                f"Could not acquire {card}: it is busy or absent, and a card serves one process at a time. See who"
                f" holds it with `hl-smi`, or choose other cards with {VISIBLE_MODULES}. The bridge said: {error}"
            ) from None
        finally:
            if pin:
                del os.environ[VISIBLE_MODULES]

    @override
    def get_device_stats(self, device: _DEVICE) -> dict[str, Any]:
        return dict(bridge.hpu().memory_stats())

    @override
    def teardown(self) -> None:
        """The bridge holds the card until the process ends."""

    @classmethod
    @override
    def register_accelerators(cls, accelerator_registry: Any) -> None:
        accelerator_registry.register(cls.name(), cls, description="Intel Gaudi", override=True)


def _acquire() -> None:
    """A card stays busy for a moment after its last process has ended, as in a restart."""
    deadline = time.monotonic() + _ACQUIRE_SECONDS
    for attempt in itertools.count():
        try:
            bridge.hpu().init()
            break
        except RuntimeError:
            if time.monotonic() >= deadline:
                raise
        if attempt == 0:
            rank_zero_info(f"The card is not free. Trying again for {_ACQUIRE_SECONDS:g} seconds.")
        time.sleep(_RETRY_SECONDS)
    # The driver has made a closed pipe or socket fatal. Python still knows what it had chosen.
    if threading.current_thread() is threading.main_thread():
        chosen = signal.getsignal(signal.SIGPIPE)
        signal.signal(signal.SIGPIPE, signal.SIG_IGN if chosen is None else chosen)


def require_card() -> None:
    """Say which of bridge, import and card is missing."""
    if not bridge.card_count():
        raise MisconfigurationException(_NO_CARD)


def host_has_card() -> bool:
    """For `accelerator="auto"`. A Gaudi host whose software is broken raises, instead of training on its CPU."""
    if not bridge.is_installed():
        return False
    if bridge.card_count():
        return True
    vendors = Path("/sys/bus/pci/devices").glob("*/vendor")
    if any(vendor.read_text().strip() == _HABANA_PCI_VENDOR for vendor in vendors):
        raise MisconfigurationException(_NO_CARD)
    rank_zero_warn(_NO_CARD)
    return False


def _visible_modules() -> list[int] | None:
    listed = os.environ.get(VISIBLE_MODULES)
    if listed is None:
        return None
    modules = _module_list(listed.split(","))
    if modules is None:
        raise MisconfigurationException(f"{VISIBLE_MODULES} lists distinct module ids, as in 2,5, but is {listed!r}.")
    return modules


def _module_list(items: Any) -> list[int] | None:
    texts = [str(item).strip() for item in items]
    if not texts or not all(text.isdecimal() for text in texts) or len(set(texts)) < len(texts):
        return None
    return [int(text) for text in texts]


def _parse(devices: Any) -> int | list[int]:
    text = str(devices).strip()
    if text in ("auto", "-1"):
        return -1
    if text.isdecimal() and int(text) > 0:
        return int(text)
    items = text.rstrip(",").split(",") if isinstance(devices, str) and "," in text else devices
    if isinstance(items, list | tuple | range) and (modules := _module_list(items)):
        return modules
    raise MisconfigurationException(
        f'`devices` is a number of cards, "auto", -1 or a list of distinct module ids, but got {devices!r}.'
    )
