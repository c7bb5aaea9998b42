from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from lightning_hpu._core import precision as formats

from .._lightning import DeepSpeedPrecision
from .precision import HPUPrecisionPlugin


class HPUDeepSpeedPrecisionPlugin(DeepSpeedPrecision):
    """DeepSpeed does not autocast: in 16 bits the whole model is cast, and the optimizer keeps a float32 copy."""

    def __init__(self, precision: str | int = "32-true", device: str = "hpu") -> None:
        super().__init__(formats.resolve(precision, device))

    @property
    def dtype(self) -> torch.dtype:
        """That of the model's weights."""
        return self._desired_dtype

    convert_modules = HPUPrecisionPlugin.convert_modules

    @override
    def backward(self, tensor: Tensor, model: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        # Lightning has divided the loss by the number of accumulated batches already.
        super().backward(tensor, model, optimizer, *args, scale_wrt_gas=False, **kwargs)
