"""Mixed precision over 16-bit weights. Batches and buffers stay in float32, and autocast makes them meet."""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_hpu._core.parallel.shards import is_zero_partitioned
from lightning_hpu._core.patching import with_forward

_WITH_STATISTICS = (
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm),
    *(nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d),
)


def cast(parameter: Tensor, dtype: torch.dtype) -> None:
    """Give a parameter the engine's type. Buffers keep theirs."""
    if parameter.is_floating_point() and not is_zero_partitioned(parameter):
        parameter.data = parameter.data.to(dtype)


def normalising_in_float32(model: nn.Module) -> AbstractContextManager[None]:
    """Give batch normalisation float32 weights as it runs. Autocast does not, and the statistics are float32."""
    layers = [module for module in model.modules() if isinstance(module, _WITH_STATISTICS)]
    return with_forward({layer: partial(_forward, layer) for layer in layers if "forward" not in vars(layer)})


def _forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    with _Float32Weights(layer):
        return type(layer).forward(layer, *args, **kwargs)


class _Float32Weights(TorchFunctionMode):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self._layer = layer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*map(self._widened, args), **{name: self._widened(value) for name, value in (kwargs or {}).items()})

    def _widened(self, value: Any) -> Any:
        is_weight = value is not None and (value is self._layer.weight or value is self._layer.bias)
        return value.float() if is_weight else value
