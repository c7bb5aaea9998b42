import torch

from .. import hpu
from ..dynamo import compile_backend  # noqa: F401
from ..utils.internal import is_lazy
from .step_closure import mark_step
from .torch_overwrites import overwrite_torch_functions
from .weight_sharing import enable_weight_sharing

__all__ = ["is_lazy", "mark_step"]

torch._register_device_module("hpu", hpu)
overwrite_torch_functions()
if is_lazy():
    enable_weight_sharing()
