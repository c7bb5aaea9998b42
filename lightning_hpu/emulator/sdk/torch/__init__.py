"""Importing this is "loading the bridge": the mode and the autocast lists are read now, and only now."""

import os

from lightning_hpu.emulator import attention, autocast, cpu_fallbacks, custom_operators, operators, runtime  # noqa: F401

from . import activity_profiler, core, distributed, hpu, utils  # noqa: F401
from .distributed import hccl  # noqa: F401
from .dynamo.compile_backend import keep_own_kernels
from .utils.internal import is_lazy

__all__ = ["is_lazy"]

os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
os.environ.setdefault("HABANA_PROFILE", "profile_api_light")

autocast.register()
attention.register()
custom_operators.register(is_lazy())
_holds_int64 = os.environ.get("PT_ENABLE_INT64_SUPPORT", str(not is_lazy())).lower() in ("1", "true")
runtime.core.start(is_lazy(), _holds_int64, cpu_fallbacks.OPERATORS)
keep_own_kernels()
