"""The number formats that a card offers."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException

from lightning_hpu._core import bridge

_OFFERED = ("32-true", "bf16-mixed", "bf16-true", "16-mixed", "fp8")
_ALIASES = {"32": "32-true", "bf16": "bf16-mixed", "16": "16-mixed", "64": "64-true"}
_REASONS = {
    "64-true": "Gaudi has no float64 arithmetic and would compute in float32",
    "16-true": "float16 weights underflow without loss scaling; bfloat16 is the card's own 16-bit type",
    **dict.fromkeys(("transformer-engine", "transformer-engine-float16"), "Transformer Engine is not used here"),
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


def around_fp8(precision: str) -> Any:
    """The precision of all that is no linear layer."""
    return "bf16-mixed" if precision == "fp8" else precision


def layers_to_keep_wide(precision: str, names: Sequence[str]) -> tuple[str, ...]:
    if names and precision != "fp8":
        raise MisconfigurationException(f'`keep_wide` is for `precision="fp8"`, but the precision is {precision}.')
    return (names,) if isinstance(names, str) else tuple(names)


def refuse_vendor_settings(recipe: Any, quant: Any = True) -> None:
    """lightning-habana handed these to Transformer Engine and Neural Compressor."""
    if recipe is not None or not isinstance(quant, bool):
        raise MisconfigurationException(
            "FP8 takes no `recipe` and no `quant` config here: each scale comes from its own tensor. Leave them out,"
            " and name the layers to leave alone in `keep_wide`."
        )


def check_for_fsdp(precision: str, fp8_recipe: Any) -> None:
    refuse_vendor_settings(fp8_recipe)
    if precision == "16-mixed":
        raise MisconfigurationException('FSDP has no loss scaling for float16. Use `precision="bf16-mixed"`.')


def without_autocast() -> AbstractContextManager[Any]:
    return torch.autocast("hpu", enabled=False) if torch.is_autocast_enabled("hpu") else nullcontext()
