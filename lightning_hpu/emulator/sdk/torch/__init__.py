"""Importing this is "loading the bridge": the mode and the autocast lists are read now, and only now."""

import os

from lightning_hpu.emulator import (
    attention,
    autocast,
    cards,
    cpu_fallbacks,
    custom_operators,
    experts,
    fp8,
    operators,  # noqa: F401  registers its kernels
    rms_norm,
    runtime,
)

from . import activity_profiler, core, distributed, hpu, utils  # noqa: F401
from .distributed import hccl  # noqa: F401
from .dynamo.compile_backend import keep_own_kernels
from .internal import bridge_config  # noqa: F401
from .utils.internal import is_lazy

__all__ = ["is_lazy"]

os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
os.environ.setdefault("HABANA_PROFILE", "profile_api_light")

autocast.register()
attention.register()
experts.register()
fp8.register()
rms_norm.register()
custom_operators.register(is_lazy())
_holds_int64 = os.environ.get("PT_ENABLE_INT64_SUPPORT", str(not is_lazy())).lower() in ("1", "true")
runtime.core.start(is_lazy(), _holds_int64, cards.kind.memory_bytes, cpu_fallbacks.operators(is_lazy()))
keep_own_kernels()
