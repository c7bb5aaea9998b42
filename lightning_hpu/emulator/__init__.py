"""A strict stand-in for Gaudi cards and their bridge, `habana_frameworks`, over host memory.

It sits underneath the plugin and imports nothing from it.
"""

import importlib
import importlib.util
import os
import sys
from dataclasses import astuple, dataclass
from pathlib import Path

from lightning_hpu.emulator import cards as _cards

__all__ = ["Counts", "counts", "emulate", "is_active"]

_VARIABLE = "LIGHTNING_HPU_EMULATE"
_CARD_VARIABLE = "LIGHTNING_HPU_EMULATE_CARD"

_takes_requests = True


def emulate(cards: int = 1, card: str | None = None) -> None:
    """Give this process, and those it starts, a host with `cards` emulated Gaudi cards.

    Call it at the top of the script. `PT_HPU_LAZY_MODE` and the autocast lists are read now, as the bridge loads.
    `card` is `"gaudi2"` or `"gaudi3"`. By default `LIGHTNING_HPU_EMULATE_CARD` says which, or else it is the first.
    """
    if not _takes_requests:
        return
    card = (card or os.environ.get(_CARD_VARIABLE) or "gaudi2").lower()
    if card not in _cards.KINDS:
        raise ValueError(f"The card to emulate ({_CARD_VARIABLE}) is gaudi2 or gaudi3, but it is {card!r}.")
    if type(cards) is not int or not 1 <= cards <= _cards.PER_HOST:
        raise ValueError(f"A Gaudi host has 1 to {_cards.PER_HOST} cards, so {cards!r} cannot be emulated.")
    if is_active():
        if (cards, _cards.KINDS[card]) != (_cards.installed, _cards.kind):
            raise RuntimeError(
                f"This process already emulates {_cards.installed} card(s) of the kind {_cards.kind.name}, and cannot"
                f" change to {cards} of {card.upper()}. Choose once: in `emulate()` or in {_VARIABLE}."
            )
        return
    if bridge := importlib.util.find_spec("habana_frameworks"):
        raise RuntimeError(
            f"Cannot emulate: the real Gaudi bridge is installed ({bridge.origin or bridge.name}), and both would"
            f" claim the hpu device. Unset {_VARIABLE} to use the cards, or emulate in an environment without it."
        )
    from lightning_hpu.emulator import runtime  # noqa: F401  builds and loads the core

    os.environ.update({_VARIABLE: str(cards), _CARD_VARIABLE: card})
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # PyTorch admits one kind of accelerator per process
    _cards.install(cards, _cards.KINDS[card])
    _install_bridge()
    if os.environ.get("LOCAL_RANK", "0") == "0":
        print(
            f"lightning_hpu: emulating {cards} Gaudi card(s) on the CPU. Speed here says nothing about a real card.",
            file=sys.stderr,
        )
    if os.environ.get("PT_HPU_AUTOLOAD") != "0":
        importlib.import_module("habana_frameworks.torch")


def ignore_further_requests() -> None:
    """Make `emulate` do nothing from now on. This is for a tool that has chosen the cards of the script it runs."""
    global _takes_requests
    _takes_requests = False


def emulate_if_asked() -> None:
    """Emulate as many cards as `LIGHTNING_HPU_EMULATE` says; none if it is unset, empty or 0."""
    value = os.environ.get(_VARIABLE, "").strip() or "0"
    if not value.isdecimal():
        raise ValueError(f"{_VARIABLE} is the number of cards to emulate, such as 2, but it is {value!r}.")
    if int(value):
        emulate(int(value))


def is_active() -> bool:
    """Whether this process emulates its cards. For labelling results, never for changing behaviour."""
    return _cards.installed > 0


@dataclass(frozen=True)
class Counts:
    """What a card would have done in this process so far. Subtract two readings to count what lies between."""

    compilations: int
    flushes: int
    host_syncs: int
    collectives: int
    collective_bytes: int
    blocking_uploads: int
    uploaded_bytes: int
    downloaded_bytes: int
    collective_stalls: int = 0

    def __sub__(self, earlier: "Counts") -> "Counts":
        return Counts(*(now - then for now, then in zip(astuple(self), astuple(earlier), strict=True)))


def counts() -> Counts:
    """Read the emulator's counters."""
    if not is_active():
        raise RuntimeError(f"Only the emulator keeps these counts. Call `lightning_hpu.emulate()` or set {_VARIABLE}.")
    from lightning_hpu.emulator import collectives, runtime

    values = runtime.core.statistics() | collectives.counters
    return Counts(**{name: values[name] for name in Counts.__dataclass_fields__})


def _install_bridge() -> None:
    """Make `sdk/` importable as `habana_frameworks`, in this process only."""
    spec = importlib.util.spec_from_file_location("habana_frameworks", Path(__file__).with_name("sdk") / "__init__.py")
    assert spec is not None
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
