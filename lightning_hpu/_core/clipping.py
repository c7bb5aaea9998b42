"""Gradient clipping by the vendor's kernel, and by foreach operators. `update/` has the default of eager mode."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from torch import Tensor

from lightning_hpu._core import bridge, torch_internals


class FusedClipper:
    """Clips the L2 norm with the card's fused kernel."""

    def __init__(self) -> None:
        self._kernels: dict[tuple[float, torch.dtype], Any] = {}

    def clip(self, parameters: Iterable[Tensor], max_norm: float) -> Tensor:
        with_gradients = [parameter for parameter in parameters if parameter.grad is not None]
        dtypes = {parameter.dtype for parameter in with_gradients}
        if len(dtypes) > 1:
            raise MisconfigurationException(
                f"Fused clipping needs gradients of one type, but there are {dtypes}. Turn `use_fused_clip_norm` off."
            )
        if not with_gradients:
            return torch.zeros(())
        key = max_norm, dtypes.pop()
        if key not in self._kernels:
            self._kernels[key] = bridge.fused_clip_norm(with_gradients, max_norm)
        norm: Tensor = self._kernels[key].clip_norm(with_gradients)
        return norm.reshape(())


@torch.no_grad()
def clip_by_norm(parameters: Iterable[Tensor], max_norm: float, norm_type: float) -> Tensor:
    groups = _gradients_by_type(parameters)
    if not groups:
        return torch.zeros(())
    norms = [norm for gradients in groups for norm in torch_internals.foreach_norm(gradients, norm_type)]
    total: Tensor = torch.linalg.vector_norm(torch.stack(norms), norm_type)
    scale = scale_for(total, max_norm)
    for gradients in groups:
        torch_internals.foreach_mul_(gradients, scale)
    return total


@torch.no_grad()
def clip_by_value(parameters: Iterable[Tensor], limit: float) -> None:
    for gradients in _gradients_by_type(parameters):
        torch_internals.foreach_clamp_min_(gradients, -limit)
        torch_internals.foreach_clamp_max_(gradients, limit)


def require_finite(norm: Tensor) -> Tensor:
    """This makes the host wait for the card."""
    if not math.isfinite(norm.item()):
        raise RuntimeError(
            "The total norm of the gradients is non-finite, so they cannot be clipped. To go on all the same, as loss"
            " scaling needs, pass `error_if_nonfinite=False`."
        )
    return norm


def scale_for(norm: Tensor, max_norm: float | Tensor) -> Tensor:
    return (max_norm / (norm + 1e-6)).clamp(max=1)


def _gradients_by_type(parameters: Iterable[Tensor]) -> list[list[Tensor]]:
    groups = defaultdict(list)
    for parameter in parameters:
        if (gradient := parameter.grad) is not None:
            groups[gradient.dtype].append(gradient)
    return list(groups.values())
