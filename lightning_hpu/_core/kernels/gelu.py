"""The exact GELU, with which BERT was trained. Unless told otherwise, the bridge computes the tanh form."""

import math
import os

import torch
from torch import Tensor
from torch.library import Library

from lightning_hpu._core import bridge
from lightning_hpu._core.kernels.dispatch import replace_kernel
from lightning_hpu._core.torch_internals import Operator

VARIABLE = "PT_HPU_FORCE_TANH_FOR_GELU"


def register(library: Library) -> None:
    """Tell the bridge, which costs nothing. Compose the GELU only if the bridge does not confirm that it has heard."""
    os.environ[VARIABLE] = os.environ.get(VARIABLE) or "0"
    if os.environ[VARIABLE].lower() in ("0", "false") and bridge.may_force_tanh_gelu():
        replace_kernel(library, "gelu", _gelu, when=_is_exact, out="out", in_place=True)
        replace_kernel(library, "gelu_backward", _gelu_backward, when=_is_exact, out="grad_input")


def _is_exact(x: Tensor, *_: object, approximate: str = "none", **__: object) -> bool:
    return approximate == "none" and x.is_floating_point()


def _share_below(x: Tensor) -> Tensor:
    """The distribution function of the standard normal distribution."""
    return (x * math.sqrt(0.5)).erf() * 0.5 + 0.5


def _gelu(op: Operator, x: Tensor, **_: object) -> Tensor:
    return (_share_below(x.float()) * x).to(x.dtype)


def _gelu_backward(op: Operator, grad: Tensor, x: Tensor, **_: object) -> Tensor:
    wide = x.float()
    slope = torch.addcmul(_share_below(wide), wide, (wide * wide * -0.5).exp(), value=1 / math.sqrt(2 * math.pi))
    return (grad * slope).to(grad.dtype)
