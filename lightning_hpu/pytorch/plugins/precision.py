"""Number formats on the card."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_hpu._core import precision as formats
from lightning_hpu._core.loss_scaling import LossScaler
from lightning_hpu._core.parallel.base import Parallelism
from lightning_hpu._core.parallel.single import Single
from lightning_hpu._core.runtime import Runtime
from lightning_hpu.config import GaudiConfig

from .._lightning import HalfPrecision, MixedPrecision, Precision


class HPUPrecisionPlugin(MixedPrecision):
    """`32-true`, `bf16-mixed`, `bf16-true`, `16-mixed` or `fp8`. `Trainer(precision=...)` creates it.

    Args:
        keep_wide: What FP8 leaves alone, by parts of its name, such as `"layers.0"` or `"*_proj"`.
    """

    def __init__(self, precision: str | int = "32-true", device: str = "hpu", *, keep_wide: Sequence[str] = ()) -> None:
        self.precision = formats.resolve(precision, device)
        self.keep_wide = formats.layers_to_keep_wide(self.precision, keep_wide)
        self.device = "hpu"
        self.scaler = LossScaler() if self.precision == "16-mixed" else None  # type: ignore[assignment]
        self._storage = HalfPrecision("bf16-true") if str(self.precision) == "bf16-true" else Precision()
        self._parallelism: Parallelism = Single(Runtime(GaudiConfig()))

    def bind(self, parallelism: Parallelism) -> None:
        """Leave clipping to the strategy's parallelism."""
        self._parallelism = parallelism

    @override
    def convert_module(self, module: nn.Module) -> nn.Module:
        formats.check_against_card(self.precision)
        return self._storage.convert_module(module)

    def convert_modules(self, module: nn.Module, *fp8_args: Any, **fp8_options: Any) -> nn.Module:
        """Check lightning-habana's arguments. The strategy converts layers to FP8 whenever a run starts."""
        if str(self.precision) == "fp8":
            given = dict(zip(("inference", "replace_layers", "recipe", "quant"), fp8_args, strict=False)) | fp8_options
            formats.refuse_vendor_settings(given.get("recipe"), given.get("quant", True))
        return module

    @override
    def convert_input(self, data: Any) -> Any:
        return self._storage.convert_input(data)

    @override
    def tensor_init_context(self) -> AbstractContextManager[Any]:
        return self._storage.tensor_init_context()

    @override
    def module_init_context(self) -> AbstractContextManager[Any]:
        return self._storage.module_init_context()

    @override
    def forward_context(self) -> AbstractContextManager[Any]:  # type: ignore[override]
        if str(self.precision) == "fp8":
            return torch.autocast("hpu", torch.bfloat16, cache_enabled=False)
        return self.autocast_context_manager() if "mixed" in self.precision else self._storage.forward_context()

    @override
    def clip_gradients(self, optimizer: Optimizer, clip_val: float = 0.0, *args: Any, **kwargs: Any) -> None:
        """Clip averaged and unscaled gradients. In manual optimisation Lightning would clip them as they are."""
        if clip_val > 0:
            unwrapped = getattr(optimizer, "optimizer", optimizer)
            self._parallelism.average(unwrapped)
            if self.scaler is not None:
                self.scaler.unscale_(unwrapped)
        Precision.clip_gradients(self, optimizer, clip_val, *args, **kwargs)

    @override
    def clip_grad_by_value(self, optimizer: Optimizer, clip_val: float) -> None:
        self._parallelism.clip_by_value(optimizer, self.main_params(optimizer), clip_val)

    @override
    def clip_grad_by_norm(self, optimizer: Optimizer, clip_val: float) -> None:
        self._parallelism.clip_by_norm(optimizer, self.main_params(optimizer), clip_val)
