from lightning_hpu.emulator.runtime import core

from ..utils.internal import is_lazy


def mark_step(device_str: str = "", sync: bool = False) -> None:
    if is_lazy():
        core.flush()


_mark_step_if_lazy = mark_step
