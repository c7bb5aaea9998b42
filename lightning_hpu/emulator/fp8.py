"""The bridge's four FP8 operators."""

import math
from typing import Any

import torch
from torch import Tensor

from lightning_hpu.emulator import cards
from lightning_hpu.emulator.custom_operators import define
from lightning_hpu.emulator.runtime import core

_E4M3, _E5M2 = _SHORT = torch.float8_e4m3fn, torch.float8_e5m2
_WIDE = torch.float32, torch.bfloat16
_Scale = Tensor | float | list[float] | None


def register() -> None:
    for overload, scale, default in (
        ("", "Tensor?", "=None"),
        (".scalar", "float", ""),
        (".scalar_list", "float[]", ""),
    ):
        define(
            f"cast_to_fp8_v2{overload}(Tensor input, {scale} scale{default}, bool stochastic_rounding=False,"
            " bool is_amax=False, ScalarType dtype=None, int[]? scale_shape=None) -> (Tensor, Tensor)",
            _cast,
        )
        define(
            f"cast_from_fp8{overload}(Tensor input, {scale} scale, ScalarType out_dtype, int[]? scale_shape=None)"
            " -> Tensor",
            _widen,
        )
        define(
            f"fp8_gemm_v2{overload}(Tensor A, bool trans_A, Tensor B, bool trans_B, Tensor? D, ScalarType out_dtype,"
            f" {scale} A_scale_inv{default}, {scale} B_scale_inv{default}, Tensor? bias=None, bool accumulate=False,"
            " int[]? B_scale_shape=None) -> Tensor",
            _multiply,
        )
    define(
        "cast_to_fp8_hybrid(Tensor input, Tensor? scale_152=None, Tensor? scale_143=None,"
        " bool stochastic_rounding=False, bool is_amax=False) -> (Tensor, Tensor, Tensor)",
        _cast_twice,
    )


def _cast(
    x: Tensor,
    scale: _Scale = None,
    is_stochastic: bool = False,
    is_amax: bool = False,
    dtype: Any = None,
    scale_shape: list[int] | None = None,
) -> tuple[Tensor, Tensor]:
    if dtype not in _SHORT:
        raise RuntimeError(f"A cast to FP8 needs `dtype` to be float8_e4m3fn or float8_e5m2, but it is {dtype}.")
    if x.dtype not in _WIDE + _SHORT:
        raise RuntimeError(f"A cast to FP8 takes float32, bfloat16 or FP8, but got {x.dtype}.")
    if x.dtype in _SHORT and (is_amax or x.dtype != dtype):
        raise RuntimeError("An input that is FP8 already keeps its dtype, and yields no amax.")
    largest = cards.kind.largest_e4m3 if dtype == _E4M3 else torch.finfo(_E5M2).max
    values = _scaled(x.float(), scale, scale_shape).clamp(-largest, largest)
    if is_stochastic and not x.is_meta:
        values = _round_at_random(values, torch.finfo(dtype)).clamp(-largest, largest)
    if not is_amax:
        return values.to(dtype), values.new_empty(0)
    return values.to(dtype), x.abs().amax().float() if x.numel() else values.new_zeros(())


def _round_at_random(values: Tensor, numbers: torch.finfo) -> Tensor:
    exponents = values.abs().clamp(min=numbers.smallest_normal).frexp().exponent
    spacing = torch.exp2(exponents - 1.0) * numbers.eps
    steps = values / spacing
    return (steps.floor() + (torch.rand(values.shape, generator=core.generator()) < steps % 1)) * spacing


def _cast_twice(
    x: Tensor, e5m2_scale: _Scale = None, e4m3_scale: _Scale = None, is_stochastic: bool = False, is_amax: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    return _cast(x, e5m2_scale, is_stochastic, False, _E5M2)[0], *_cast(x, e4m3_scale, is_stochastic, is_amax, _E4M3)


def _widen(x: Tensor, scale: _Scale, dtype: torch.dtype, scale_shape: list[int] | None = None) -> Tensor:
    _require_types([x], dtype)
    return _scaled(x.float(), scale, scale_shape).to(dtype)


def _multiply(
    a: Tensor,
    transposes_a: bool,
    b: Tensor,
    transposes_b: bool,
    addend: Tensor | None,
    dtype: torch.dtype,
    a_scale: _Scale = None,
    b_scale: _Scale = None,
    bias: Tensor | None = None,
    accumulates: bool = False,
    b_scale_shape: list[int] | None = None,
) -> Tensor:
    _require_types([a, b], dtype)
    if accumulates and addend is None:
        raise RuntimeError("With `accumulate`, fp8_gemm_v2 needs the tensor D.")
    if a_scale is not None and torch.as_tensor(a_scale).numel() != 1:
        raise RuntimeError("fp8_gemm_v2 is known to take scales per channel only for B.")
    product = (a.mT if transposes_a else a).float() @ (b.mT if transposes_b else b).float()
    product = _scaled(_scaled(product, a_scale, None), b_scale, b_scale_shape)
    for term in (bias, addend if accumulates else None):
        if term is not None:
            if term.dtype != dtype:
                raise RuntimeError(f"fp8_gemm_v2 takes `bias` and D in its output's {dtype}, but got {term.dtype}.")
            product = product + term
    return product.to(dtype)


def _require_types(inputs: list[Tensor], output: torch.dtype) -> None:
    types = {tensor.dtype for tensor in inputs}
    if len(types) > 1 or not types <= set(_SHORT):
        raise RuntimeError(f"The inputs must be of one FP8 dtype, but they are {types}.")
    if output not in _WIDE:
        raise RuntimeError(f"FP8 widens to float32 or bfloat16, but not to {output}.")


def _scaled(values: Tensor, scale: _Scale, shape: list[int] | None) -> Tensor:
    if scale is None or isinstance(scale, float):
        return values if scale is None else values * scale
    factors = torch.as_tensor(scale, device=values.device).float()
    if shape is not None and factors.numel() != math.prod(shape):
        raise RuntimeError(f"There are {factors.numel()} scales, which do not fill the shape {shape}.")
    return values * (factors if shape is None else factors.reshape(shape))
