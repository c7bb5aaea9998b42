from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from lightning_hpu.emulator import custom_operators

from ..core import mark_step

__all__ = ["FusedClipNorm", "FusedRMSNorm"]


class FusedClipNorm:
    def __init__(self, parameters: Iterable[Tensor], max_norm: float) -> None:
        dtype = next((parameter.dtype for parameter in parameters), torch.float32)
        self.max_norm_t = torch.tensor([max_norm], dtype=dtype).to("hpu")

    @torch.no_grad()
    def clip_norm(self, parameters: Iterable[Tensor] | Tensor) -> Tensor:
        mark_step()
        parameters = [parameters] if isinstance(parameters, Tensor) else parameters
        grads = [parameter.grad for parameter in parameters if parameter.grad is not None]
        if not grads:
            return torch.tensor(0.0)
        if any(grad.dtype != self.max_norm_t.dtype for grad in grads):
            raise RuntimeError("FusedClipNorm needs all gradients in the type of the first parameter.")
        if custom_operators.is_only_counted(grads, grads):
            return self.max_norm_t
        with custom_operators.one_launch():
            norm: Tensor = torch.stack([grad.norm() for grad in grads]).norm().reshape(1)
            scale = (self.max_norm_t / (norm + 1e-6)).clamp(max=1).squeeze()
            for grad in grads:
                grad.mul_(scale)
        mark_step()
        return norm


class FusedRMSNorm(torch.autograd.Function):
    """The options choose among kernels, which here all give the same numbers."""

    @staticmethod
    def forward(
        ctx: Any,
        data_in: Tensor,
        gamma: Tensor,
        eps: float,
        use_stages: bool = True,
        bwd_mode: int = 0,
        fast_math: bool = False,
    ) -> Tensor:
        output, inverse = torch.ops.hpu.rms_norm(data_in, gamma, eps)
        ctx.save_for_backward(data_in, gamma, inverse)
        ctx.kernel = use_stages, bwd_mode
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *torch.ops.hpu.rms_norm_backward(grad, *ctx.saved_tensors, *ctx.kernel), None, None, None, None
