"""Number formats on the card."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.plugins import HalfPrecision, MixedPrecision, Precision
from torch import nn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_hpu import bridge
from lightning_hpu._core import foreach
from lightning_hpu.loss_scaling import LossScaler

_OFFERED = ("32-true", "bf16-mixed", "bf16-true", "16-mixed")
_ALIASES = {"32": "32-true", "bf16": "bf16-mixed", "16": "16-mixed", "64": "64-true"}
_REASONS = {
    "64-true": "Gaudi has no float64 arithmetic and would compute in float32",
    "16-true": "float16 weights underflow without loss scaling; bfloat16 is the card's own 16-bit type",
    **dict.fromkeys(("fp8", "transformer-engine", "transformer-engine-float16"), "FP8 is not offered yet"),
}


class HPUPrecisionPlugin(MixedPrecision):
    """`32-true`, `bf16-mixed`, `bf16-true`, or `16-mixed` with loss scaling. `Trainer(precision=...)` creates it."""

    def __init__(self, precision: str | int = "32-true", device: str = "hpu") -> None:
        name = _ALIASES.get(str(precision), str(precision))
        if name not in _OFFERED:
            reason = _REASONS.get(name, "there is no such precision")
            raise MisconfigurationException(
                f"`precision={precision!r}` cannot run on an HPU: {reason}. Choose one of {', '.join(_OFFERED)}."
            )
        if torch.device(device).type != "hpu":
            raise MisconfigurationException(f"HPUPrecisionPlugin serves the hpu device, but got `device={device!r}`.")
        self.precision = name  # type: ignore[assignment]
        self.device = "hpu"
        self.scaler = LossScaler() if name == "16-mixed" else None  # type: ignore[assignment]
        self._storage = HalfPrecision("bf16-true") if name == "bf16-true" else Precision()
        self._fuse_clipping = False
        self._clippers: dict[tuple[float, torch.dtype], Any] = {}

    @override
    def convert_module(self, module: nn.Module) -> nn.Module:
        if self.precision == "16-mixed" and not bridge.supports_fp16():
            raise MisconfigurationException('First-generation Gaudi has no float16. Use `precision="bf16-mixed"`.')
        return self._storage.convert_module(module)

    def convert_modules(self, module: nn.Module, *fp8_args: Any, **fp8_options: Any) -> nn.Module:
        """lightning-habana converted layers to FP8 here, and did nothing in any other precision."""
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
        return self.autocast_context_manager() if "mixed" in self.precision else self._storage.forward_context()

    @override
    def clip_gradients(self, optimizer: Optimizer, clip_val: float = 0.0, *args: Any, **kwargs: Any) -> None:
        """Lightning refuses a fused optimizer, to which CUDA's scaler leaves the unscaling. Ours never does."""
        if self.scaler is not None and clip_val > 0 and optimizer.defaults.get("fused"):
            self.scaler.unscale_(optimizer)
        Precision.clip_gradients(self, optimizer, clip_val, *args, **kwargs)

    @override
    def clip_grad_by_value(self, optimizer: Optimizer, clip_val: float) -> None:
        if foreach.suits(optimizer):
            return foreach.clip_by_value(self.main_params(optimizer), clip_val)
        super().clip_grad_by_value(optimizer, clip_val)

    @override
    def clip_grad_by_norm(self, optimizer: Optimizer, clip_val: float) -> None:
        if self._fuse_clipping:
            self._clip_with_fused_kernel(optimizer, clip_val)
        elif foreach.suits(optimizer):
            foreach.clip_by_norm(self.main_params(optimizer), clip_val)
        else:
            super().clip_grad_by_norm(optimizer, clip_val)

    def _clip_with_fused_kernel(self, optimizer: Optimizer, clip_val: float) -> None:
        parameters = [parameter for parameter in self.main_params(optimizer) if parameter.grad is not None]
        dtypes = {parameter.dtype for parameter in parameters}
        if len(dtypes) > 1:
            raise MisconfigurationException(
                f"Fused clipping needs gradients of one type, but there are {dtypes}. Turn `use_fused_clip_norm` off."
            )
        if parameters:
            key = clip_val, dtypes.pop()
            if key not in self._clippers:
                self._clippers[key] = bridge.fused_clip_norm(parameters, clip_val)
            self._clippers[key].clip_norm(parameters)

    @override
    def teardown(self) -> None:
        self._clippers.clear()
