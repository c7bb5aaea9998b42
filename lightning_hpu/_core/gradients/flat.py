"""Gradients as views of one buffer."""

import weakref
from collections.abc import Callable, Sequence
from operator import attrgetter, is_
from typing import Any, ClassVar

import torch
from torch import Tensor

from lightning_hpu._core import torch_internals
from lightning_hpu._core.gradients.overlap import Overlap
from lightning_hpu._core.gradients.slices import Slices
from lightning_hpu._core.gradients.unused import UsageFlags, UsageInStore

_grad = attrgetter("grad")


class FlatGradients:
    """The gradients of some parameters as views of a buffer, which autograd adds into and which is averaged in place.

    A parameter that no rank used ends with no gradient, as in plain PyTorch, and optimizers leave it alone.
    """

    def __init__(self, parameters: Sequence[Tensor], wire_dtype: torch.dtype, *, whole: bool, gapless: bool) -> None:
        self.parameters = parameters
        self.is_averaged = False
        self._slices = Slices(parameters, wire_dtype, whole=whole, gapless=gapless)
        # Views given out as zeros, with their version then. One whose version has moved on was used.
        self._blank: dict[int, int] = {}
        self._usage = UsageInStore(self._slices) if gapless else UsageFlags(self._slices)
        self.overlap = Overlap(self._slices, parameters) if len(self._slices) > 1 else None
        self._knows_order = False
        self._next_order: list[Tensor] = []
        self._guarded_type = type("LocalGradient", (_LocalGradient,), {"average": weakref.WeakMethod(self.average)})
        self._is_guarded = False

    @property
    def _views(self) -> list[Tensor]:
        return self._slices.views

    def learn_order(self) -> None:
        """On every rank, after `average`. A slice waits for all before it, so gradients should lie as they arrive."""
        if self.overlap and not self._knows_order:
            self._knows_order = True
            self._next_order = [self.parameters[index] for index in self.overlap.agreed_order()]

    def attach(self) -> None:
        """Make every gradient its view again, whatever `zero_grad` or the user did to it."""
        if self.overlap and self._next_order:  # only now, since `zero_grad` has let go of the old slices
            self.parameters, self._next_order = self._next_order, []
            self._slices.lay_out(self.parameters)
            self.overlap.watch(self.parameters)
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
            self._slices.zero()
        elif missing:
            torch_internals.foreach_zero_([self._views[index] for index in missing])
        for index in missing:
            self._blank[index] = torch_internals.version(self._views[index])

    def average(self) -> None:
        if self.is_averaged:
            return
        if self.overlap:
            self.overlap.end()
        are_views = all(map(is_, map(_grad, self.parameters), self._views))
        if self._is_guarded or self._next_order or not are_views:
            self.attach()
        unused = self._unused()
        trainable = [index for index in unused if self.parameters[index].requires_grad]
        self._usage.report(trainable)
        self._slices.finish()
        used_elsewhere = self._usage.used_elsewhere(trainable) if trainable else set()
        for index in unused:
            if index not in used_elsewhere:
                self.parameters[index].grad = None
        self._blank.clear()
        self.is_averaged = True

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
        views = self._views
        return [index for index, version in self._blank.items() if torch_internals.version(views[index]) == version]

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
        torch_internals.foreach_zero_,
        *(getattr(Tensor, name).__get__ for name in ("grad_fn", "device", "dtype", "shape", "is_sparse")),
    }

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in cls._BLIND:
            for kind in types:
                if issubclass(kind, _LocalGradient):
                    kind.average()()
        with torch_internals.without_subclass_functions():
            return func(*args, **(kwargs or {}))
