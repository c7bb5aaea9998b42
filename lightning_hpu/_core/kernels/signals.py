"""Layers of convolutional networks that a card gets wrong or cannot run: `roll`, and some of one dimension."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.library import Library
from torch.nn import functional as F

from lightning_hpu._core.kernels.dispatch import replace, replace_kernel
from lightning_hpu._core.torch_internals import Operator


def register(library: Library) -> None:
    replace_kernel(library, "roll", _roll, when=_has_full_turn)
    replace_kernel(library, "upsample_linear1d", _linear, when=_drifts, out="out")
    replace_kernel(library, "upsample_nearest1d", partial(_nearest, 0), when=_is_resizable, out="out")
    replace_kernel(library, "_upsample_nearest_exact1d", partial(_nearest, 0.5), when=_is_resizable, out="out")
    replace(library, "max_pool1d_with_indices", _max_pool, when=_window_is_wider)


def _has_full_turn(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> bool:
    return x.numel() > 0 and x.dim() > 0 and len(shifts) == len(dims) > len(_true_turns(x, shifts, dims))


def _true_turns(x: Tensor, shifts: Sequence[int], dims: Sequence[int]) -> list[tuple[int, int]]:
    return [(shift, dim) for shift, dim in zip(shifts, dims, strict=True) if shift % x.size(dim)]


def _roll(op: Operator, x: Tensor, shifts: Sequence[int], dims: Sequence[int]) -> Any:
    """Leave out the shifts by a multiple of the size, for which the card reads a strided tensor wrongly."""
    turns = _true_turns(x, shifts, dims)
    return op(x, *zip(*turns, strict=True)) if turns else x.clone()


def _is_resizable(x: Tensor, size: Sequence[int], *_: object, **__: object) -> bool:
    """Anything else is left to PyTorch, for its error."""
    return x.dim() == 3 and len(size) == 1 and min(size[0], *x.shape[1:]) > 0


def _drifts(x: Tensor, size: Sequence[int], align_corners: bool, *_: object, **__: object) -> bool:
    if not (_is_resizable(x, size) and x.is_floating_point()):
        return False
    less, more = sorted((int(x.shape[2]), int(size[0])))
    return align_corners or more % less != 0 or (more // less).bit_count() != 1


def _step(x: Tensor, size: Sequence[int], factor: float | None) -> float:
    """How far apart in the input two neighbours of the output lie."""
    return 1 / factor if factor and factor > 0 else x.shape[2] / size[0]


def _places(x: Tensor, size: Sequence[int], start: float) -> Tensor:
    return torch.arange(size[0], dtype=torch.float32, device=x.device) + start


def _samples(x: Tensor, places: Tensor) -> Tensor:
    return x.index_select(2, places.long().clamp(max=x.shape[2] - 1))


def _nearest(start: float, op: Operator, x: Tensor, size: Sequence[int], factor: float | None = None) -> Tensor:
    """Pick the samples, as the card's own kernel fails on the result of a batch norm."""
    return _samples(x, _places(x, size, start) * _step(x, size, factor))


def _linear(op: Operator, x: Tensor, size: Sequence[int], align_corners: bool, factor: float | None = None) -> Tensor:
    if align_corners:
        places = _places(x, size, 0) * ((x.shape[2] - 1) / max(size[0] - 1, 1))
    else:
        places = (_places(x, size, 0.5) * _step(x, size, factor) - 0.5).relu()
    left = places.floor()
    share = places - left
    return (_samples(x, left) * (1 - share) + _samples(x, left + 1) * share).to(x.dtype)


def _overhang(
    x: Tensor, kernel: Sequence[int], _: Any = (), padding: Sequence[int] = (0,), dilation: Sequence[int] = (1,)
) -> int:
    return (kernel[0] - 1) * dilation[0] + 1 - x.shape[-1] - 2 * padding[0]


def _window_is_wider(x: Tensor, kernel: Sequence[int], stride: Sequence[int] = (), *options: Any) -> bool:
    """Whether there is one window, which reaches past the input. Only `ceil_mode`, the last option, allows that."""
    if len(options) < 3 or not (x.is_floating_point() and x.dim() and kernel and all(options)):
        return False
    return 0 < _overhang(x, kernel, stride, *options[:2]) < (stride or kernel)[0]


def _max_pool(op: Operator, x: Tensor, *args: Any) -> Any:
    return op(F.pad(x, (0, _overhang(x, *args[:4])), value=-math.inf), *args)
