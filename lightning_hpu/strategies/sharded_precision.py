"""Number formats under DeepSpeed and FSDP. `Trainer(precision=...)` creates the one that the strategy needs."""

import math
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.plugins import DeepSpeedPrecision
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_hpu.accelerator import CARD
from lightning_hpu.precision import HPUPrecisionPlugin
from lightning_hpu.strategies.shards import local_part


class HPUDeepSpeedPrecisionPlugin(DeepSpeedPrecision):
    """DeepSpeed does not autocast: in 16 bits the whole model is cast, and the optimizer keeps a float32 copy."""

    def __init__(self, precision: str | int = "32-true", device: str = "hpu") -> None:
        super().__init__(HPUPrecisionPlugin(precision, device).precision)  # type: ignore[arg-type]

    convert_modules = HPUPrecisionPlugin.convert_modules

    @override
    def backward(self, tensor: Tensor, model: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        # Lightning has divided the loss by the number of accumulated batches already.
        super().backward(tensor, model, optimizer, *args, scale_wrt_gas=False, **kwargs)


class HPUFSDPPrecision(HPUPrecisionPlugin):
    """`32-true`, `bf16-true`, or `bf16-mixed`: float32 shards and gradients, gathered and computed in bfloat16."""

    def __init__(
        self, precision: str | int = "32-true", device: str = "hpu", recipe: Any = None, replace_layers: bool = False
    ) -> None:
        super().__init__(precision, device)
        if recipe is not None or replace_layers:
            raise MisconfigurationException("`recipe` and `replace_layers` are for FP8, which is not offered yet.")
        if self.precision == "16-mixed":
            raise MisconfigurationException('FSDP has no loss scaling for float16. Use `precision="bf16-mixed"`.')

    @override
    def convert_module(self, module: nn.Module) -> nn.Module:
        """The strategy converts it, once, before sharding."""
        return module

    @override
    @torch.no_grad()
    def clip_grad_by_norm(self, optimizer: Optimizer, clip_val: float) -> None:
        """As PyTorch's, but gradients may be sharded or whole, and on the card or offloaded."""
        gradients = [parameter.grad for parameter in self.main_params(optimizer) if parameter.grad is not None]
        squares = torch.zeros((), device=CARD)
        for gradient in gradients:
            norm = torch.linalg.vector_norm(local_part(gradient), dtype=torch.float32)
            squares += norm.square() / _copies(gradient)
        dist.all_reduce(squares)
        scale = (clip_val / (squares.sqrt() + 1e-6)).clamp(max=1)
        scales = {device: scale.to(device) for device in {gradient.device for gradient in gradients}}
        for gradient in gradients:
            local_part(gradient).mul_(scales[gradient.device])


def _copies(tensor: Tensor) -> int:
    """How many ranks hold the same numbers as this one."""
    if not isinstance(tensor, DTensor):
        return dist.get_world_size()
    splits = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return dist.get_world_size() // math.prod(size for size, placement in splits if not placement.is_replicate())
