"""Finds the cards, and gives each process its own."""

import itertools
import os
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.fabric.utilities.rank_zero import rank_zero_info, rank_zero_warn

from lightning_hpu._core import bridge, recipe_cache

CARD = torch.device("hpu", 0)  # a process drives one card, and always calls it 0
MODULE_ID = "HLS_MODULE_ID"
VISIBLE_MODULES = "HABANA_VISIBLE_MODULES"

_ACQUIRE_SECONDS, _RETRY_SECONDS = 10.0, 0.5
_HABANA_PCI_VENDOR = "0x1da3"
_NO_CARD = (
    "The Gaudi bridge is installed but finds no card. Check the driver with `hl-smi`, and start containers with"
    ' `--runtime=habana -e HABANA_VISIBLE_DEVICES=all`. To run on the CPU, pass `accelerator="cpu"`.'
)


def is_available() -> bool:
    try:
        return bridge.card_count() > 0
    except MisconfigurationException:
        return False


def available_count() -> int:
    if not is_available():
        return 0
    visible = _visible_modules()
    return bridge.card_count() if visible is None else min(len(visible), bridge.card_count())


def parse_devices(devices: Any) -> int | list[int]:
    """A number of cards, or a list of module ids."""
    available = available_count()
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


def with_index(device: torch.device) -> torch.device:
    return CARD if device == torch.device("hpu") else device


def is_held() -> bool:
    """Whether this process has acquired a card."""
    return bridge.is_loaded() and bool(bridge.hpu().is_initialized())


def take(modules: list[int] | None, local_rank: int, local_size: int) -> None:
    """Acquire this rank's card. `modules` is the list that the user gave as `devices`, if they gave one."""
    visible = _visible_modules()
    if modules is not None:
        module = str(modules[local_rank])
        if is_held() and module != os.environ.get(MODULE_ID):
            raise MisconfigurationException(
                f"`devices={modules}` asks for module {module}, but this process already holds a card and"
                f" cannot change it. Use no hpu tensor before the run starts, or set {VISIBLE_MODULES}."
            )
        os.environ[MODULE_ID] = module
    elif MODULE_ID not in os.environ and local_size > 1 and not is_held():
        os.environ[MODULE_ID] = str(local_rank if visible is None else visible[local_rank])
    if modules is None or visible is not None:
        acquire()
        return
    # Without this variable the bridge swaps a busy module for any free one, and the user named this one.
    os.environ[VISIBLE_MODULES] = os.environ[MODULE_ID]
    try:
        acquire()
    finally:
        del os.environ[VISIBLE_MODULES]


def acquire() -> None:
    """The bridge then holds the card until the process ends."""
    keep_recipes()
    try:
        _initialize()
    except RuntimeError as error:
        card = f"Gaudi module {os.environ[MODULE_ID]}" if MODULE_ID in os.environ else "any Gaudi card"
        raise RuntimeError(
            f"Could not acquire {card}: it is busy or absent, and a card serves one process at a time. See who"
            f" holds it with `hl-smi`, or choose other cards with {VISIBLE_MODULES}. The bridge said: {error}"
        ) from None


def keep_recipes() -> None:
    """Have the card that this process will acquire keep its compiled recipes on disk."""
    if not is_held():
        recipe_cache.prepare(kind())


def kind() -> str:
    """Return the PCI device ids of this host's cards. To ask the bridge for their name would acquire one."""
    with suppress(OSError):
        vendors = Path("/sys/bus/pci/devices").glob("*/vendor")
        ours = (vendor for vendor in vendors if vendor.read_text().strip() == _HABANA_PCI_VENDOR)
        return " ".join(sorted({vendor.with_name("device").read_text().strip() for vendor in ours}))
    return ""


def _initialize() -> None:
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
    if kind():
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
