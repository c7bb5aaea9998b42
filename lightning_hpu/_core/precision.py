"""The number formats that a card offers."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException

from lightning_hpu._core import bridge

_OFFERED = ("32-true", "bf16-mixed", "bf16-true", "16-mixed")
_ALIASES = {"32": "32-true", "bf16": "bf16-mixed", "16": "16-mixed", "64": "64-true"}
_REASONS = {
    "64-true": "Gaudi has no float64 arithmetic and would compute in float32",
    "16-true": "float16 weights underflow without loss scaling; bfloat16 is the card's own 16-bit type",
    **dict.fromkeys(("fp8", "transformer-engine", "transformer-engine-float16"), "FP8 is not offered yet"),
}


def resolve(precision: str | int, device: str) -> Any:
    """Lightning's full name for the precision."""
    name = _ALIASES.get(str(precision), str(precision))
    if name not in _OFFERED:
        reason = _REASONS.get(name, "there is no such precision")
        raise MisconfigurationException(
            f"`precision={precision!r}` cannot run on an HPU: {reason}. Choose one of {', '.join(_OFFERED)}."
        )
    if torch.device(device).type != "hpu":
        raise MisconfigurationException(f"This precision plugin serves the hpu device, but got `device={device!r}`.")
    return name


def check_against_card(precision: str) -> None:
    if precision == "16-mixed" and not bridge.supports_fp16():
        raise MisconfigurationException('First-generation Gaudi has no float16. Use `precision="bf16-mixed"`.')


def check_for_fsdp(precision: str, fp8_recipe: Any, replace_layers: bool) -> None:
    if fp8_recipe is not None or replace_layers:
        raise MisconfigurationException("`recipe` and `replace_layers` are for FP8, which is not offered yet.")
    if precision == "16-mixed":
        raise MisconfigurationException('FSDP has no loss scaling for float16. Use `precision="bf16-mixed"`.')


def without_autocast() -> AbstractContextManager[Any]:
    return torch.autocast("hpu", enabled=False) if torch.is_autocast_enabled("hpu") else nullcontext()
