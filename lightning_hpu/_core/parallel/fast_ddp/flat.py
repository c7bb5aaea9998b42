"""Gradients as views of one buffer."""

import weakref
from collections.abc import Sequence
from operator import attrgetter, is_

import torch
from torch import Tensor

from lightning_hpu._core import torch_internals
from lightning_hpu._core.parallel.fast_ddp.on_first_use import (
    LocalGradient,
    average_before_bare_steps,
    average_on_first_use,
)
from lightning_hpu._core.parallel.fast_ddp.overlap import Overlap
from lightning_hpu._core.parallel.fast_ddp.packing import Packing
from lightning_hpu._core.parallel.fast_ddp.slices import Slices
from lightning_hpu._core.parallel.fast_ddp.unused import UsageFlags, UsageInStore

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
        self._whole, self._packing = whole, Packing()
        self._overlap = Overlap(self._slices, self._packing, parameters) if len(self._slices) > 1 else None
        self._knows_order = False
        self._next_order: list[Tensor] = []
        self._guarded_type = type("LocalGradient", (LocalGradient,), {"average": weakref.WeakMethod(self.average)})
        self._is_guarded = False

    @property
    def _views(self) -> list[Tensor]:
        return self._slices.views

    def learn_order(self) -> None:
        """Agree on the order in which gradients arrive, on every rank and after `average`.

        A slice waits for all before it, so they should lie in that order.
        """
        if self._overlap and not self._knows_order:
            self._knows_order = True
            self._next_order = [self.parameters[index] for index in self._overlap.agreed_order()]

    def begin_last_pass(self) -> None:
        """Prepare a backward pass that `average` will follow. This replaces `attach`."""
        # Unpacked gradients take memory of their own. So the buffer must be small, or be packed slice by slice.
        has_room = self._overlap.starts_early if self._overlap else not self._whole
        self.attach(packs=has_room and not self.parameters[0].is_cpu)  # a CPU has no launches to save
        if self._overlap:
            self._overlap.begin()

    def attach(self, *, packs: bool = False) -> None:
        """Make every gradient its view again, whatever `zero_grad` or the user did to it."""
        if self._overlap and self._overlap.is_watching:  # the last pass has raised, and the script has caught that
            self._overlap.is_watching = False
            self._slices.receive_started()
        self._reorder()
        are_local = self._is_guarded
        self._guard(False)
        self._pack()
        self._leave_kept_gradients(are_local)
        self._renew_views()
        self.is_averaged = False
        missing, views = [], self._views
        for index, (parameter, view) in enumerate(zip(self.parameters, views, strict=True)):
            if parameter.grad is None:
                missing.append(index)
            elif parameter.grad is not view:
                parameter.grad = view.copy_(parameter.grad.detach().to_dense())
        if len(missing) == len(views):
            self._slices.zero()
        elif missing:
            torch_internals.foreach_zero_([views[index] for index in missing])
        for index in missing:
            parameter, view = self.parameters[index], views[index]
            if packs and self._packing.admit(index, parameter, view):
                self._blank.pop(index, None)
            else:
                parameter.grad, self._blank[index] = view, torch_internals.version(view)

    def _reorder(self) -> None:
        """Lay out the learnt order. Before `zero_grad` has let go of the old slices, both would be held at once."""
        if self._overlap and self._next_order:
            self.parameters, self._next_order = self._next_order, []
            self._slices.lay_out(self.parameters)
            self._overlap.watch(self.parameters)

    def _leave_kept_gradients(self, are_local: bool) -> None:
        """Move to new slices if the script has kept a gradient past `zero_grad`, so that it keeps its values."""
        pairs = map(is_, map(_grad, self.parameters), self._views)
        dropped = [index for index, is_attached in enumerate(pairs) if not is_attached]
        if not self._slices.are_kept(dropped):
            return
        if are_local:
            kept = [self._views[index] for index in dropped]
            average_on_first_use(kept, self._slices.without_views().finish)
        self._drop_unused()
        self._blank.clear()
        self._slices.lay_out(self.parameters)

    def _renew_views(self) -> None:
        """Replace loose views. An old one stays its parameter's gradient, for `attach` to copy, if it was used."""
        for index in self._slices.views_to_renew():
            parameter, view = self.parameters[index], self._views[index]
            if self._blank.pop(index, None) == torch_internals.version(view) and parameter.grad is view:
                parameter.grad = None
            self._slices.renew_view(index, parameter)

    def _pack(self) -> None:
        for span in self._slices.spans:
            self._packing.pack(span)

    def average(self) -> None:
        if self.is_averaged:
            return
        if self._overlap:
            self._overlap.end()
        self._pack()
        are_views = all(map(is_, map(_grad, self.parameters), self._views))
        if self._is_guarded or self._next_order or not are_views or self._slices.views_to_renew():
            self.attach()
        unused = self._unused()
        trainable = [index for index in unused if self.parameters[index].requires_grad]
        self._packing.note_unused(self.parameters[index] for index in trainable)
        self._usage.report(trainable)
        self._slices.finish()
        used_elsewhere = self._usage.used_elsewhere(trainable) if trainable else set()
        for index in unused:
            if index not in used_elsewhere:
                self.parameters[index].grad = None
        self._blank.clear()
        self.is_averaged = True

    def average_on_first_use(self) -> None:
        average_before_bare_steps()
        self._guard(not self.is_averaged)

    def release(self) -> None:
        """Leave the parameters with ordinary gradients."""
        if self._overlap:
            self._overlap.remove()
        self._guard(False)
        self._drop_unused()

    def _drop_unused(self) -> None:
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
