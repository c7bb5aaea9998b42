"""Infinities and NaN in sorting, maxima, minima and clamping.

The card pads rows with infinities, so a row's own get an index past its end. And it passes over NaN, which would hide
a diverged model behind a finite loss.
"""

import math
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.library import Library

from lightning_hpu._core.kernels.dispatch import replace_kernel
from lightning_hpu._core.torch_internals import Operator

_LARGEST = torch.finfo(torch.float32).max


def register(library: Library) -> None:
    fix = partial(replace_kernel, library, when=_is_float)
    fix("sort", _sort, out="values")
    fix("sort.stable", _sort, when=_is_float_and_not_stable, out="values_stable")
    fix("topk", _topk, out="values")
    for name, sign in (("max", 1), ("min", -1)):
        fix(f"arg{name}", partial(_arg_extreme, sign), out="out")
        fix(name, _of_all, out="unary_out")
        fix(f"a{name}", _along, out="out")
        fix(f"{name}.dim", _value_and_index, out=f"dim_{name}")
        fix(f"{name}imum", _elementwise, when=_any_is_float, out="out")
        fix(f"clamp_{name}.Tensor", _elementwise, when=_any_is_float, out="Tensor_out", in_place=True)
        fix(f"clamp_{name}", partial(_clamp_one_side, name), when=_is_float32, out="out", in_place=True)
    fix("clamp.Tensor", _elementwise, when=_any_is_float, out="Tensor_out", in_place=True)
    fix("clamp", _clamp, when=_has_open_bound, out="out", in_place=True)
    fix("median", _of_all)
    fix("median.dim", _value_and_index, out="dim_values")
    fix("aminmax", _both_extremes, out="out")
    fix("linalg_vector_norm", _infinity_norm, when=_is_infinity_norm, out="out")
    fix("max_pool2d_with_indices", partial(_max_pool, 2), out="out")
    fix("max_pool3d_with_indices", partial(_max_pool, 3), out="out")


def _is_float(x: Tensor, *_: object, **__: object) -> bool:
    return x.is_floating_point()


def _is_float32(x: Tensor, *_: object, **__: object) -> bool:
    return x.dtype in (torch.float32, torch.float64)


def _is_float_and_not_stable(x: Tensor, *, stable: bool | None, **_: object) -> bool:
    return x.is_floating_point() and not stable  # the stable sort is right


def _any_is_float(*operands: Tensor | None, **_: object) -> bool:
    return any(x is not None and x.is_floating_point() for x in operands)


def _has_open_bound(x: Tensor, low: float | None = None, high: float | None = None, **_: object) -> bool:
    return _is_float32(x) and (low is None) != (high is None)


def _is_infinity_norm(x: Tensor, order: float = 2, *_: object, **__: object) -> bool:
    return order in (math.inf, -math.inf)


def _finite_keys(x: Tensor, nan: float = _LARGEST) -> Tensor:
    """Give finite numbers in the order of `x`. Halving makes room for the infinities and NaN.

    The keys of keys keep that order too, which matters where a compiled graph leaves an operator to the dispatcher.
    """
    return (x.float() * 0.5).nan_to_num(nan, 0.75 * _LARGEST, -0.75 * _LARGEST)


def _sort(op: Operator, x: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = False) -> Any:
    indices = _finite_keys(x).sort(dim, descending).indices
    return x.gather(dim, indices), indices


def _topk(op: Operator, x: Tensor, k: int, dim: int = -1, *args: Any) -> Any:
    indices = op(_finite_keys(x), k, dim, *args)[1]
    return x.gather(dim, indices), indices


def _arg_extreme(sign: int, op: Operator, x: Tensor, *args: Any) -> Any:
    return op(_finite_keys(x, nan=sign * _LARGEST), *args)


def _with_nan(values: Tensor, has_nan: Tensor) -> Tensor:
    return values.masked_fill(has_nan, math.nan)


def _of_all(op: Operator, x: Tensor) -> Any:
    return _with_nan(op(x), x.isnan().any())


def _along(op: Operator, x: Tensor, dims: Any = (), keepdim: bool = False) -> Any:
    return _with_nan(op(x, dims, keepdim), _has_nan(x, dims, keepdim))


def _both_extremes(op: Operator, x: Tensor, *, dim: int | None = None, keepdim: bool = False) -> Any:
    extremes, has_nan = op(x, dim=dim, keepdim=keepdim), _has_nan(x, None if dim is None else [dim], keepdim)
    return tuple(_with_nan(values, has_nan) for values in extremes)


def _infinity_norm(op: Operator, x: Tensor, order: float, dims: Any = None, keepdim: bool = False, **dtype: Any) -> Any:
    return _with_nan(op(x, order, dims, keepdim, **dtype), _has_nan(x, dims, keepdim))


def _has_nan(x: Tensor, dims: Any, keepdim: bool) -> Tensor:
    return x.isnan().any(dims, keepdim) if dims else x.isnan().any()


def _value_and_index(op: Operator, x: Tensor, dim: int, keepdim: bool = False) -> Any:
    values, indices = op(x if _is_float32(x) else x.float(), dim, keepdim)
    marks, first_nan = x.isnan().float().max(dim, keepdim)
    has_nan = marks > 0
    return _with_nan(values.to(x.dtype), has_nan), torch.where(has_nan, first_nan, indices)


def _elementwise(op: Operator, *operands: Tensor | None) -> Any:
    return _with_nan(op(*operands), reduce(torch.logical_or, [x.isnan() for x in operands if x is not None]))


def _clamp(op: Operator, x: Tensor, low: float | None = None, high: float | None = None) -> Any:
    """Name both bounds, since the bridge takes the largest finite number for one that is left out."""
    return op(x, -math.inf if low is None else low, math.inf if high is None else high)


def _clamp_one_side(side: str, op: Operator, x: Tensor, bound: float) -> Any:
    return x.clamp(bound, math.inf) if side == "min" else x.clamp(-math.inf, bound)


def _max_pool(dims: int, op: Operator, x: Tensor, *args: Any) -> Any:
    """Pool the places of the NaNs too. That finds a window's last, by an index in the card's own numbering."""
    values, indices = op(x, *args)
    plane = x.shape[-dims:]
    places = torch.arange(1, math.prod(plane) + 1, dtype=torch.float32, device=x.device).view(plane)
    last_place, last_nan = op(x.isnan() * places, *args)
    has_nan = last_place > 0
    return _with_nan(values, has_nan), torch.where(has_nan, last_nan, indices)
