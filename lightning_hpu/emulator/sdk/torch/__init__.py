"""Importing this is "loading the bridge": the mode and the autocast lists are read now, and only now."""

import os

from lightning_hpu.emulator import autocast, custom_operators, operators, runtime  # noqa: F401

from . import core, distributed, hpu, utils  # noqa: F401
from .distributed import hccl  # noqa: F401
from .utils.internal import is_lazy

__all__ = ["is_lazy"]

os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
os.environ.setdefault("HABANA_PROFILE", "profile_api_light")

autocast.register()
custom_operators.register(is_lazy())
runtime.core.start(is_lazy(), os.environ.get("PT_ENABLE_INT64_SUPPORT", str(not is_lazy())).lower() in ("1", "true"))
