"""Infinities and NaN in sorting, maxima and minima.

The card pads rows with infinities, so a row's own get an index past its end. And it passes over NaN, which would hide
a diverged model behind a finite loss.
"""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.library import Library

from lightning_hpu._core.kernels.dispatch import replace
from lightning_hpu._core.torch_internals import Operator

_LARGEST = torch.finfo(torch.float32).max
_LAST_DIGIT = 2.0**104  # the distance between float32's largest numbers


def register(library: Library) -> None:
    replace(library, "sort", _sort, when=_is_float, out="values")
    replace(library, "sort.stable", _sort, when=_is_float_and_not_stable, out="values_stable")
    replace(library, "topk", _topk, when=_is_float, out="values")
    for name, sign in (("max", 1), ("min", -1)):
        replace(library, f"arg{name}", _arg_extreme, when=_is_16_bits, out="out")
        replace(library, name, partial(_extreme, sign), when=_is_float, out="unary_out")
        replace(library, f"a{name}", partial(_extreme, sign), when=_is_float, out="out")
        replace(library, f"{name}.dim", partial(_extreme_and_index, sign), when=_is_float, out=f"dim_{name}")
        replace(library, f"{name}imum", _extreme_of_two, when=_either_is_float, out="out")
    for name in ("linalg_vector_norm", "norm.Scalar"):
        replace(library, name, partial(_extreme, 1), when=_is_infinity_norm)
    for name in ("max_pool2d_with_indices", "max_pool3d_with_indices"):
        replace(library, name, _max_pool, when=_is_float)


def _is_float(x: Tensor, *_: object, **__: object) -> bool:
    return x.is_floating_point()


def _is_float_and_not_stable(x: Tensor, *, stable: bool | None, **_: object) -> bool:
    return x.is_floating_point() and not stable  # the stable sort is right


def _is_16_bits(x: Tensor, *_: object, **__: object) -> bool:
    """Only there does the index of a row's extreme go wrong."""
    return x.dtype in (torch.bfloat16, torch.float16)


def _either_is_float(first: Tensor, second: Tensor, **_: object) -> bool:
    return first.is_floating_point() or second.is_floating_point()


def _is_infinity_norm(x: Tensor, order: float | None = 2, *_: object, **__: object) -> bool:
    return order == math.inf


def _finite_keys(x: Tensor) -> Tensor:
    """Numbers in the order of `x`. The two largest magnitudes of float32 stand for NaN and the infinities."""
    x, infinity, finite = x.detach().float(), _LARGEST - _LAST_DIGIT, _LARGEST - 2 * _LAST_DIGIT
    return torch.where(x.isfinite(), x.clamp(-finite, finite), x.nan_to_num(_LARGEST, infinity, -infinity))


def _sort(op: Operator, x: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = False) -> Any:
    indices = _finite_keys(x).sort(dim, descending).indices
    return x.gather(dim, indices), indices


def _topk(op: Operator, x: Tensor, k: int, dim: int = -1, *args: Any) -> Any:
    indices = op(_finite_keys(x), k, dim, *args)[1]
    return x.gather(dim, indices), indices


def _arg_extreme(op: Operator, x: Tensor, *args: Any) -> Any:
    return op(x.float(), *args)


def _nan_marks(x: Tensor, sign: int) -> Tensor:
    """Zeros, and `sign` for each NaN. The operator that missed a NaN finds its mark."""
    marks = x.detach().isnan().to(x.dtype)
    return marks if sign > 0 else -marks


def _with_nan(values: Tensor, has_nan: Tensor) -> Tensor:
    return torch.where(has_nan, values + math.nan, values)  # a sum lets the gradient through


def _extreme(sign: int, op: Operator, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    return _with_nan(op(x, *args, **kwargs), op(_nan_marks(x, sign), *args, **kwargs) == sign)


def _extreme_and_index(sign: int, op: Operator, x: Tensor, *args: Any) -> Any:
    values, indices = op(x.float() if _is_16_bits(x) else x, *args)
    marks, first_nan = op(_nan_marks(x, sign), *args)
    has_nan = marks == sign
    return _with_nan(values.to(x.dtype), has_nan), torch.where(has_nan, first_nan, indices)


def _extreme_of_two(op: Operator, first: Tensor, second: Tensor) -> Any:
    # The bridge turns a CPU scalar into a kind of number that cannot be passed on to Python.
    if first.device != second.device:
        device = second.device if first.is_cpu else first.device
        first, second = (x.to(device, non_blocking=True) if x.dim() == 0 else x for x in (first, second))
    return _with_nan(op(first, second), first.isnan() | second.isnan())


def _max_pool(op: Operator, x: Tensor, *args: Any) -> Any:
    """The indices stay, since the card gives them a meaning of its own."""
    values, indices = op(x, *args)
    return _with_nan(values, op(_nan_marks(x, 1), *args)[0] == 1), indices
