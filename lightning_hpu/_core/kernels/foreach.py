"""The foreach operators to which optimizers give a new number in every step: a learning rate, a bias correction.

The bridge compiles such numbers into the graph. These versions pass them as tensors.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.library import Library

from lightning_hpu._core import torch_internals
from lightning_hpu._core.kernels.dispatch import replace
from lightning_hpu._core.torch_internals import Operator

Numbers = float | Sequence[float]

_TYPES = (torch.float32, torch.bfloat16, torch.float64)
_TEMPORARY_BYTES = 256 << 20


def register(library: Library) -> None:
    fix = partial(replace, library, when=_has_numbers_for_floats, traced=False)
    for overload in ("Scalar", "ScalarList"):
        for name in ("_foreach_mul", "_foreach_mul_", "_foreach_div", "_foreach_div_"):
            fix(f"{name}.{overload}", partial(_with_tensors, torch_internals.operator(f"aten::{name}.List")))
        for name in ("_foreach_addcmul_", "_foreach_addcdiv_"):
            fix(f"{name}.{overload}", partial(_add_scaled_pairs, torch_internals.operator(f"aten::{name}.Scalar")))
    fix("_foreach_add_.ScalarList", partial(_with_tensors, torch_internals.operator("aten::_foreach_add_.List")))
    fix("_foreach_add_.List", _add_scaled)


def _has_numbers_for_floats(*args: Any, **kwargs: Any) -> bool:
    """A factor must not change the result's type. float16 is left out, as a scaled operand could underflow."""
    lists = [arg for arg in args if isinstance(arg, list) and isinstance(arg[0], Tensor)]
    has_numbers = len(lists) < len(args) + len(kwargs)  # the dispatcher leaves out a factor of 1
    return has_numbers and all(x.dtype in _TYPES and x.device.type == "hpu" for tensors in lists for x in tensors)


def _with_tensors(by_tensors: Operator, op: Operator, tensors: list[Tensor], numbers: Numbers) -> Any:
    return by_tensors(tensors, _on_card(numbers, tensors))


def _add_scaled(op: Operator, targets: list[Tensor], others: list[Tensor], *, alpha: float) -> None:
    _accumulate(op, alpha, targets, others)


def _add_scaled_pairs(
    unscaled: Operator, op: Operator, targets: list[Tensor], first: list[Tensor], second: list[Tensor], by: Numbers
) -> None:
    _accumulate(unscaled, by, targets, first, second)


def _accumulate(
    add: Callable[..., Any], numbers: Numbers, targets: list[Tensor], scaled: list[Tensor], *rest: list[Tensor]
) -> None:
    factors = _on_card(numbers, scaled)
    for part in _parts(scaled):
        products = torch_internals.foreach_mul(scaled[part], factors[part])
        add(targets[part], products, *(tensors[part] for tensors in rest))


def _on_card(numbers: Numbers, tensors: list[Tensor]) -> list[Tensor]:
    """One scalar for each tensor. Equal numbers share theirs."""
    each = numbers if isinstance(numbers, Sequence) else [numbers] * len(tensors)
    # A float32 scalar leaves the type of any tensor alone, except of another scalar.
    wanted = [(n, torch.float32 if x.dim() else x.dtype) for n, x in zip(each, tensors, strict=True)]
    made = {(n, dtype): tensors[0].new_empty((), dtype=dtype).fill_(n) for n, dtype in dict.fromkeys(wanted)}
    return [made[key] for key in wanted]


def _parts(tensors: list[Tensor]) -> Iterator[slice]:
    start = size = 0
    for end, tensor in enumerate(tensors, start=1):
        size += tensor.nbytes
        if size >= _TEMPORARY_BYTES or end == len(tensors):
            yield slice(start, end)
            start, size = end, 0
