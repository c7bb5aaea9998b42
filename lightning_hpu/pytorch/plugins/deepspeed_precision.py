from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from lightning_hpu._core import precision as formats
from lightning_hpu._core.parallel.zero.gradients import BackwardThroughEngine

from .._lightning import DeepSpeedPrecision, Precision, is_overridden
from .gradient_hooks import GradientHooks
from .precision import HPUPrecisionPlugin


class HPUDeepSpeedPrecisionPlugin(GradientHooks, DeepSpeedPrecision):
    """DeepSpeed does not autocast: in 16 bits the whole model is cast, and the optimizer keeps a float32 copy."""

    def __init__(self, precision: str | int = "32-true", device: str = "hpu", *, keep_wide: Sequence[str] = ()) -> None:
        name = formats.resolve(precision, device)
        super().__init__(formats.around_fp8(name))
        self.precision, self.keep_wide = name, formats.layers_to_keep_wide(name, keep_wide)

    @property
    def dtype(self) -> torch.dtype:
        """That of the model's weights."""
        return self._desired_dtype

    convert_modules = HPUPrecisionPlugin.convert_modules

    @override
    def backward(self, tensor: Tensor, model: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        if is_overridden("backward", model):
            with BackwardThroughEngine(self.gradient_access):
                model.backward(tensor, *args, **kwargs)
        else:
            self.gradient_access.backward(tensor, *args, **kwargs)

    clip_gradients = Precision.clip_gradients  # Lightning's plugin for DeepSpeed ignores the call

    @override
    def clip_grad_by_norm(self, optimizer: Any, clip_val: float) -> None:
        self.gradient_access.clip_by_norm(clip_val)

    @override
    def clip_grad_by_value(self, optimizer: Any, clip_val: float) -> None:
        self.gradient_access.clip_by_value(clip_val)
