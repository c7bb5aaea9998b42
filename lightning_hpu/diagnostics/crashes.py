"""Calls that end or spoil a run on a card, and that no operator fix cures. docs/assumptions.md has the sources."""

from typing import Any

from torch import Tensor

from lightning_hpu._core import bridge
from lightning_hpu.diagnostics import cpu_scalars

_WIDEST_KERNEL = 256
_LARGE_SQUARE = 44
_SPLIT = "Add up several narrower convolutions"
_FIXED_ELEMENTWISE = {"max", "min", "maximum", "minimum", "clamp", "clamp_min", "clamp_max", "clip"}


def find(name: str, args: Any, kwargs: Any, *, lazy: bool, compiled: bool) -> tuple[str, str] | None:
    """The message and the cure, given the name of a torch function that has an argument on the card."""
    if name.rstrip("_") in _FIXED_ELEMENTWISE and any(map(cpu_scalars.is_marked, (*args, *kwargs.values()))):
        return cpu_scalars.MESSAGE, cpu_scalars.CURE
    first = args[0]
    if name in ("scatter", "scatter_") and _argument(args, kwargs, 3, "src") is first:
        return "`scatter` fails on Gaudi 3 when its source is its input.", "Pass a `clone()` as the source."
    if name.startswith("conv") and isinstance(weight := _argument(args, kwargs, 1, "weight"), Tensor):
        if max(weight.shape[2:], default=0) > _WIDEST_KERNEL:
            return f"A card compiles no kernel wider than {_WIDEST_KERNEL}.", f"{_SPLIT}."
        if lazy and (message := _fault_of_lazy_convolution(first, weight)):
            return message, f"{_SPLIT}, or use eager mode."
        if compiled and _argument(args, kwargs, 4, "padding") == "valid":
            return '`padding="valid"` fails to compile.', "Pass `padding=0`."
    if name == "glu" and compiled:
        return "`glu` fails to compile.", "Split with `chunk`, and multiply one half by the sigmoid of the other."
    if name == "quantile" and lazy:
        return "`quantile` ends the process in lazy mode.", "Take it from `sort`, or on the CPU."
    if name == "exponential_" and kwargs.get("generator") is not None and bridge.captures_collectives():
        return "`exponential_` with a generator crashes under lazy collectives.", "Draw on the host, and upload that."
    if name == "one_hot" and _argument(args, kwargs, 1, "num_classes") in (None, -1):
        return "`one_hot` fails without a number of classes.", "Pass `num_classes`."
    return None


def _fault_of_lazy_convolution(x: Tensor, weight: Tensor) -> str | None:
    """Both faults need a kernel that spans over half of its input."""
    widths = weight.shape[2:]
    pairs = [(width, length) for width, length in zip(widths[::-1], x.shape[::-1], strict=False) if length < 2 * width]
    if len(pairs) == len(widths) == 2 and min(widths) >= _LARGE_SQUARE:
        return f"In lazy mode a kernel of {widths[0]} by {widths[1]} over so small an input can stop the card."
    if x.requires_grad and any(_WIDEST_KERNEL // 2 < width < _WIDEST_KERNEL < length for width, length in pairs):
        return "In lazy mode a kernel of 129 to 255 over so short an input gives a wrong gradient of the input."
    return None


def _argument(args: Any, kwargs: Any, place: int, name: str) -> Any:
    return args[place] if place < len(args) else kwargs.get(name)
