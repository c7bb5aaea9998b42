"""Gradients as views of one buffer."""

import weakref
from collections.abc import Callable, Sequence
from operator import attrgetter, is_
from typing import Any, ClassVar

import torch
from torch import Tensor

from lightning_hpu.gradients.overlap import Overlap
from lightning_hpu.gradients.slices import Slices

_ALIGNMENT = 8  # elements; fused optimizers vectorise only over aligned gradients
_LEAST_MEAN_BYTES = 64 << 10  # for smaller gradients, a hook on each costs more than overlap hides
_grad = attrgetter("grad")


class FlatGradients:
    """The gradients of some parameters as views of one buffer, which autograd adds into and which is averaged in place.

    After the gradients the buffer has one flag per parameter, set by the ranks that used it. So a parameter that no
    rank used ends with no gradient, as in plain PyTorch, and optimizers leave it alone.
    """

    def __init__(self, parameters: Sequence[Tensor], wire_dtype: torch.dtype, *, whole: bool) -> None:
        self.parameters = parameters
        self.is_averaged = False
        sizes = [*(p.numel() + -p.numel() % _ALIGNMENT for p in parameters), len(parameters)]
        self._buffer = parameters[0].new_zeros(sum(sizes))
        *pieces, self._flags = self._buffer.split(sizes)
        self._views = [_shaped_like(p, piece) for p, piece in zip(parameters, pieces, strict=True)]
        # Views given out as zeros, with their version then. One whose version has moved on was used.
        self._blank: dict[int, int] = {}
        whole = whole or self._buffer.nbytes < len(parameters) * _LEAST_MEAN_BYTES
        self._slices = Slices(self._buffer, wire_dtype, whole=whole)
        self.overlap = Overlap(self._slices, parameters, self._views) if len(self._slices) > 1 else None
        self._guarded_type = type("LocalGradient", (_LocalGradient,), {"average": weakref.WeakMethod(self.average)})
        self._is_guarded = False

    def attach(self) -> None:
        """Make every gradient its view again, whatever `zero_grad` or the user did to it."""
        if self._is_guarded:
            self._guard(False)
        self.is_averaged = False
        missing = []
        for index, (parameter, view) in enumerate(zip(self.parameters, self._views, strict=True)):
            grad = parameter.grad
            if grad is view:
                continue
            if grad is None:
                missing.append(index)
            else:
                view.copy_(grad.detach().to_dense())
            parameter.grad = view
        if len(missing) == len(self._views):
            self._buffer.zero_()
        elif missing:
            torch._foreach_zero_([self._views[index] for index in missing])
        for index in missing:
            self._blank[index] = self._views[index]._version

    def average(self) -> None:
        if self.is_averaged:
            return
        if self.overlap:
            self.overlap.end()
        if self._is_guarded or not all(map(is_, map(_grad, self.parameters), self._views)):
            self.attach()
        unused_here = self._unused()
        if unused_here:
            flags = torch.ones(len(self._views)).index_fill_(0, torch.tensor(unused_here), 0)
            self._flags.copy_(flags, non_blocking=True)
        else:
            self._flags.fill_(1)
        self._slices.finish()
        if unused_here:
            self._drop_unless_used_elsewhere(unused_here)
        self._blank.clear()
        self.is_averaged = True

    def _drop_unless_used_elsewhere(self, indices: list[int]) -> None:
        # Reading the flags makes the host wait, so only a rank that lacks a gradient reads them.
        in_doubt = any(self.parameters[index].requires_grad for index in indices)
        used_elsewhere = self._flags.tolist() if in_doubt else None
        for index in indices:
            if not (used_elsewhere and used_elsewhere[index]):
                self.parameters[index].grad = None

    def average_on_first_use(self) -> None:
        self._guard(not self.is_averaged)

    def release(self) -> None:
        """Leave the parameters with ordinary gradients."""
        if self.overlap:
            self.overlap.remove()
        self._guard(False)
        for index in self._unused():
            if self.parameters[index].grad is self._views[index]:
                self.parameters[index].grad = None

    def _unused(self) -> list[int]:
        return [index for index, version in self._blank.items() if self._views[index]._version == version]

    def _guard(self, guarded: bool) -> None:
        if guarded != self._is_guarded:
            self._is_guarded = guarded
            for view in self._views:
                view.__class__ = self._guarded_type if guarded else Tensor


class _LocalGradient(Tensor):
    """A gradient that is still this rank's own. Whatever uses its values has them averaged first.

    In manual optimisation nobody knows whether a backward pass is the last before the step. Waiting for the step
    would clip each rank's gradient separately; not waiting would average once per micro-batch.
    """

    average: ClassVar[Callable[[], Any]]

    # What `zero_grad` does, and questions that are not about values.
    _BLIND: ClassVar[set[Any]] = {
        Tensor.zero_,
        Tensor.detach_,
        Tensor.requires_grad_,
        torch._foreach_zero_,
        *(getattr(Tensor, name).__get__ for name in ("grad_fn", "device", "dtype", "shape", "is_sparse")),
    }

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in cls._BLIND:
            for kind in types:
                if issubclass(kind, _LocalGradient):
                    kind.average()()
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


def _shaped_like(parameter: Tensor, piece: Tensor) -> Tensor:
    strides = torch.empty_like(parameter, device="meta").stride()  # keeps channels-last
    # `.data` gives each view a version counter of its own.
    return piece.as_strided(parameter.shape, strides).data
