"""Turns Transformers' hub kernels off in a process that has the bridge.

They are code that Transformers downloads, and none is for Gaudi. By default a pretrained model looks for them as it
loads and in each `train()` or `eval()`, and raises if it is on the card by then.
"""

import gc
import os
import sys
from collections.abc import Iterable
from functools import cache
from typing import Any

from torch import nn

from lightning_hpu._core import bridge, library_internals

_VARIABLE = "USE_HUB_KERNELS"


@cache
def install() -> None:
    """Turn them off now if the bridge is installed, and otherwise when an emulated one loads."""
    # It must not wait for an installed bridge, which Transformers may load within `from_pretrained`.
    if bridge.is_installed():
        _turn_off()
    else:
        bridge.when_loaded(_turn_off)


def turn_off_in(objects: Iterable[Any]) -> None:
    """Turn them off in each of the objects that is a Transformers model."""
    for model in objects:
        kind = type(model)  # a wrapper such as PEFT's would pass the questions on to its model
        has_setting = issubclass(kind, nn.Module) and isinstance(getattr(kind, "use_kernels", None), property)
        if has_setting and model.use_kernels:
            library_internals.forget_hub_kernels(model)


def _turn_off() -> None:
    os.environ.setdefault(_VARIABLE, "NO")
    if "kernels" in sys.modules:  # a model may be loaded already, and no strategy sees a teacher or a pipeline
        turn_off_in(gc.get_objects())
