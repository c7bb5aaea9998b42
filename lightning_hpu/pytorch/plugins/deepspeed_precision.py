"""Number formats under ZeRO."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from lightning_hpu._core.parallel.zero.gradients import BackwardThroughEngine
from lightning_hpu._core.parallel.zero.parallelism import ZeRO
from lightning_hpu._core.precision import around_fp8

from .._lightning import DeepSpeedPrecision, Precision, is_overridden
from .gradient_hooks import GradientHooks
from .precision import HPUPrecisionPlugin


class HPUDeepSpeedPrecisionPlugin(GradientHooks, DeepSpeedPrecision):
    """Runs steps as `HPUPrecisionPlugin` does. In 16 bits the weights are cast too, and ZeRO keeps a float32 copy."""

    _zero: ZeRO

    def __init__(self, precision: str | int = "32-true", device: str = "hpu", *, keep_wide: Sequence[str] = ()) -> None:
        self._formats = HPUPrecisionPlugin(precision, device, keep_wide=keep_wide)
        super().__init__(around_fp8(self._formats.precision))
        self.precision, self.keep_wide = self._formats.precision, self._formats.keep_wide

    @property
    def dtype(self) -> torch.dtype:
        """The type of the model's weights."""
        return self._desired_dtype

    def bind(self, zero: ZeRO, *, is_manual: bool) -> None:
        """Leave gradients to the strategy's parallelism, whose engine has started."""
        self._zero, self.gradient_access, self.is_manual = zero, zero.gradients, is_manual

    @override
    def convert_module(self, module: nn.Module) -> nn.Module:
        return self._formats.convert_module(module)

    def convert_modules(self, module: nn.Module, *fp8_args: Any, **fp8_options: Any) -> nn.Module:
        """Check lightning-habana's arguments. The strategy converts layers to FP8 whenever a run starts."""
        return self._formats.convert_modules(module, *fp8_args, **fp8_options)

    @override
    def convert_input(self, data: Any) -> Any:
        return self._formats.convert_input(data)

    @override
    def forward_context(self) -> AbstractContextManager[Any]:
        return self._formats.forward_context()

    @contextmanager
    @override
    def train_step_context(self) -> Iterator[None]:
        """Under manual optimisation, a bare `loss.backward()` goes through the engine too."""
        bare = BackwardThroughEngine(self._bare_backward, self._zero.gradients.model) if self.is_manual else None
        with super().train_step_context(), bare or nullcontext():
            yield

    def _bare_backward(self, loss: Tensor, **options: Any) -> None:
        self._zero.backward(loss, partial(self._zero.gradients.backward, **options), averages_at_once=True)

    @override
    def backward(self, tensor: Tensor, model: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        if is_overridden("backward", model):
            with BackwardThroughEngine(self._zero.gradients.backward):
                model.backward(tensor, *args, **kwargs)
        else:
            self._zero.gradients.backward(tensor, *args, **kwargs)

    @override
    def clip_gradients(self, *args: Any, **kwargs: Any) -> None:
        Precision.clip_gradients(self, *args, **kwargs)  # Lightning's plugin for DeepSpeed ignores the call

    @override
    def clip_grad_by_norm(self, optimizer: Any, clip_val: float) -> None:
        self._zero.clip_by_norm(optimizer, self.main_params(optimizer), clip_val)

    @override
    def clip_grad_by_value(self, optimizer: Any, clip_val: float) -> None:
        self._zero.clip_by_value(optimizer, self.main_params(optimizer), clip_val)
