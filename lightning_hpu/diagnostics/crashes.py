"""Calls that end a run on a card, and that no operator fix cures. docs/assumptions.md has the sources."""

from typing import Any

from torch import Tensor

_WIDEST_KERNEL = 256


def find(name: str, args: Any, kwargs: Any, *, lazy: bool, compiled: bool) -> tuple[str, str] | None:
    """The message and the cure, given the name of a torch function whose first argument is on the card."""
    first = args[0]
    if name in ("scatter", "scatter_") and _argument(args, kwargs, 3, "src") is first:
        return "`scatter` fails on Gaudi 3 when its source is its input.", "Pass a `clone()` as the source."
    if name.startswith("conv") and isinstance(weight := _argument(args, kwargs, 1, "weight"), Tensor):
        if max(weight.shape[2:], default=0) > _WIDEST_KERNEL:
            return f"A card compiles no kernel wider than {_WIDEST_KERNEL}.", "Add up several narrower convolutions."
        if compiled and _argument(args, kwargs, 4, "padding") == "valid":
            return '`padding="valid"` fails to compile.', "Pass `padding=0`."
    if name == "glu" and compiled:
        return "`glu` fails to compile.", "Split with `chunk`, and multiply one half by the sigmoid of the other."
    if name == "quantile" and lazy:
        return "`quantile` ends the process in lazy mode.", "Take it from `sort`, or on the CPU."
    bounds = _argument(args, kwargs, 2, "min"), _argument(args, kwargs, 3, "max")
    if name == "histc" and any(isinstance(bound, float) for bound in bounds):
        return "`histc` fails with bounds that are floats.", "Count on the CPU."
    if name == "one_hot" and _argument(args, kwargs, 1, "num_classes") in (None, -1):
        return "`one_hot` fails without a number of classes.", "Pass `num_classes`."
    return None


def _argument(args: Any, kwargs: Any, place: int, name: str) -> Any:
    return args[place] if place < len(args) else kwargs.get(name)
