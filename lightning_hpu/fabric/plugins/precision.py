"""Number formats on the card."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from lightning_hpu._core import bridge
from lightning_hpu._core import precision as formats
from lightning_hpu._core.loss_scaling import LossScaler
from lightning_hpu._core.runtime import Runtime

from .._lightning import HalfPrecision, MisconfigurationException, Precision

_AUTOCAST_TYPES = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16, "fp8": torch.bfloat16}


class HPUPrecision(Precision):
    """`32-true`, `bf16-mixed`, `bf16-true`, `16-mixed` or `fp8`. `Fabric(precision=...)` creates it.

    Mixed precision does not round a model's inputs, as under the Trainer. Outputs come back in float32.
    `keep_wide` names the layers that FP8 leaves alone.
    """

    def __init__(self, precision: str | int = "32-true", device: str = "hpu", *, keep_wide: Sequence[str] = ()) -> None:
        name = formats.resolve(precision, device)
        self.precision, self.device = name, "hpu"
        self.keep_wide = formats.layers_to_keep_wide(name, keep_wide)
        self.scaler = LossScaler() if name == "16-mixed" else None
        self._storage = HalfPrecision("bf16-true") if name == "bf16-true" else Precision()
        self._outputs = Precision() if name == "32-true" else HalfPrecision()
        self._runtime: Runtime | None = None
        if self.scaler is not None:
            # Not as a method of the class, for which Fabric would forbid `loss.backward()` in every precision.
            self.backward = self._scaled_backward  # type: ignore[method-assign]

    def bind(self, runtime: Runtime) -> None:
        """Have the first forward pass check `keep_wide` against all the models that have been set up by then."""
        self._runtime = runtime

    @override
    def convert_module(self, module: nn.Module) -> nn.Module:
        formats.check_against_card(self.precision)
        return self._storage.convert_module(module)

    @override
    def tensor_init_context(self) -> AbstractContextManager[Any]:
        return self._storage.tensor_init_context()

    @override
    def module_init_context(self) -> AbstractContextManager[Any]:
        return self._storage.module_init_context()

    @override
    def convert_input(self, data: Any) -> Any:
        return self._storage.convert_input(data)

    @override
    def forward_context(self) -> AbstractContextManager[Any]:
        if self._runtime is not None:
            self._runtime.check_keep_wide()
        if self.precision not in _AUTOCAST_TYPES:
            return self._storage.forward_context()
        # A cached cast would outlive an optimizer step within `fabric.autocast()`, and has no place in a graph.
        return torch.autocast("hpu", _AUTOCAST_TYPES[self.precision], cache_enabled=False)

    @override
    def convert_output(self, data: Any) -> Any:
        data = self._outputs.convert_output(data)
        if not torch.is_grad_enabled():
            bridge.mark_step()  # no backward pass will end this graph
        return data

    def _scaled_backward(self, tensor: Tensor, model: nn.Module | None, *args: Any, **kwargs: Any) -> None:
        assert self.scaler is not None
        if self._runtime is not None:
            self.scaler.refuse_other_steps(self._runtime.models)
        super().backward(self.scaler.scale(tensor), model, *args, **kwargs)

    @override
    def unscale_gradients(self, optimizer: Any) -> None:
        if self.scaler is not None:
            self.scaler.unscale_(getattr(optimizer, "optimizer", optimizer))  # past Fabric's wrapper

    @override
    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        if self.scaler is None:
            return super().optimizer_step(optimizer, **kwargs)
        if kwargs.get("closure") is not None:
            raise MisconfigurationException('Loss scaling takes no closure. Use `precision="bf16-mixed"`.')
        output = self.scaler.step(optimizer, **kwargs)
        self.scaler.update()
        return output

    @override
    def state_dict(self) -> dict[str, Any]:
        return {} if self.scaler is None else self.scaler.state_dict()

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.scaler is not None:
            self.scaler.load_state_dict(state_dict)
