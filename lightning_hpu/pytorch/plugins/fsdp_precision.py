"""The precision plugin of FSDP."""

from collections.abc import Sequence
from typing import Any

from torch import nn
from typing_extensions import override

from lightning_hpu._core import precision as formats

from .gradient_hooks import GradientHooks
from .precision import HPUPrecisionPlugin


class HPUFSDPPrecision(GradientHooks, HPUPrecisionPlugin):
    """Sets the types under FSDP. In `bf16-mixed` and `fp8`, float32 shards are gathered in bfloat16."""

    def __init__(
        self,
        precision: str | int = "32-true",
        device: str = "hpu",
        recipe: Any = None,
        replace_layers: bool = False,
        *,
        keep_wide: Sequence[str] = (),
    ) -> None:
        super().__init__(precision, device, keep_wide=keep_wide)
        formats.check_for_fsdp(self.precision, recipe)

    @override
    def convert_module(self, module: nn.Module) -> nn.Module:
        """Leave the module as it is. The strategy converts it, once, before sharding."""
        return module
