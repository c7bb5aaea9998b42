"""Averages the gradients of some parameters, at once or when they are first used."""

import weakref
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from typing_extensions import override

from lightning_hpu._core import torch_internals
from lightning_hpu._core.parallel.fast_ddp.on_first_use import Waiting, average_before_bare_steps, average_now
from lightning_hpu._core.parallel.fast_ddp.overlap import Overlap
from lightning_hpu._core.parallel.fast_ddp.slices import Averaging, Layout, is_borrowed


class FlatGradients:
    """The gradients of parameters of one type and device. Autograd makes them, and averaging moves them into slices.

    A parameter that no rank used ends with no gradient, as in plain PyTorch, and optimizers leave it alone.
    """

    def __init__(self, parameters: Sequence[Tensor], wire_dtype: torch.dtype, *, overlap: bool) -> None:
        self.parameters, self._wire_dtype = parameters, wire_dtype
        self.is_averaged = False
        self._layout = Layout(parameters, wire_dtype)
        self._overlap = Overlap() if overlap and self._layout.suits_overlap else None
        if self._overlap:
            self._overlap.watch(parameters, self._layout.ends)
        self._knows_order = self._will_recur = self._overlap is None
        self._early: Averaging | None = None  # the one that the backward pass has begun
        self._waiting: _AverageOnFirstUse | None = None
        # Zeros in the place of missing gradients, while they wait. One whose version has moved on was used.
        self._blank: dict[int, Tensor] = {}
        self._borrowed: set[Tensor] = set()  # the parameters whose gradients lie in a buffer of the script's

    def learn_order(self) -> None:
        """Agree on the order in which gradients arrive, on every rank and after `average`.

        A slice waits for all before it, so they should lie in that order.
        """
        if self._overlap and not self._knows_order:
            self._knows_order = True
            self.parameters = [self.parameters[index] for index in self._overlap.agreed_order()]
            self._layout = Layout(self.parameters, self._wire_dtype)
            self._overlap.watch(self.parameters, self._layout.ends)

    def begin_pass(self, *, starts_early: bool = False) -> None:
        """Prepare a backward pass. Slices may start early only in one that `average` will follow."""
        if self._overlap and self._early:  # the last pass has raised, and the script has caught that
            self._overlap.end()
            self._early.receive()
        self._early, self.is_averaged = None, False
        for index in self._stop_waiting():
            self.parameters[index].grad = None
        self._borrowed = {one for one in self.parameters if one.grad is not None and is_borrowed(one.grad)}
        if self._overlap and starts_early:
            self._early = self._new_averaging()
            self._overlap.begin(self._early)

    def average(self) -> None:
        if self.is_averaged:
            return
        if self._overlap:
            self._overlap.end()
        parameters = self.parameters
        unused = self._stop_waiting() + [index for index, parameter in enumerate(parameters) if parameter.grad is None]
        averaging, self._early = self._early or self._new_averaging(), None
        elsewhere = averaging.finish(unused, [index for index in unused if parameters[index].requires_grad])
        for index in unused:
            if index not in elsewhere or parameters[index].grad is None:
                parameters[index].grad = elsewhere.get(index)
        self.is_averaged = self._will_recur = True

    def average_on_first_use(self) -> None:
        """Leave the averaging until something uses a gradient's values."""
        if self.is_averaged or self._waiting:
            return
        average_before_bare_steps()
        parameters = self.parameters
        average_now(parameters)  # of one that was kept from an earlier pass, and has been put back
        if any(torch_internals.is_view(one.grad) for one in parameters if one.grad is not None):
            self.average()  # nothing would show that the script uses the buffer behind them
            return
        # A script that lists the gradients before it uses any must also find those that only other ranks have.
        missing = [index for index, one in enumerate(parameters) if one.grad is None and one.requires_grad]
        self._blank = dict(zip(missing, self._layout.zeros(missing), strict=True)) if missing else {}
        for index, zeros in self._blank.items():
            parameters[index].grad = zeros
        gradients = [_dense_gradient(parameters, index) for index in range(len(parameters))]
        self._waiting = _AverageOnFirstUse(self, self._layout, gradients)

    def release(self) -> None:
        """Leave the parameters with ordinary gradients."""
        if self._overlap:
            self._overlap.remove()
        self._early = None
        for index in self._stop_waiting():
            self.parameters[index].grad = None

    def is_waiting(self, index: int, gradient: Tensor, among: Waiting) -> bool:
        """Say whether `average` would take this gradient from among those."""
        return among is self._waiting and self.parameters[index].grad is gradient

    def _new_averaging(self) -> Averaging:
        gradient, borrowed = partial(_dense_gradient, self.parameters), {id(one.grad) for one in self._borrowed}
        return Averaging(self._layout, gradient, borrowed, will_recur=self._will_recur)

    def _stop_waiting(self) -> list[int]:
        """Release the parameters' gradients, and return the indices of those that are still blank."""
        if self._waiting is None:
            return []
        released = self._waiting.release(partial(self.is_waiting, among=self._waiting))
        blank, self._blank, self._waiting = self._blank, {}, None
        return [
            index for index, zeros in blank.items() if released[index] is zeros and not torch_internals.version(zeros)
        ]


class _AverageOnFirstUse(Waiting):
    """Averages the parameters' gradients, or those that the script has kept past `zero_grad`, whichever it uses."""

    def __init__(self, flat: FlatGradients, layout: Layout, gradients: Sequence[Tensor | None]) -> None:
        super().__init__(gradients)
        self._flat, self._layout = weakref.ref(flat), layout  # weak, since its parameters hold the gradients

    @override
    def average(self, used: Tensor) -> None:
        flat = self._flat()
        if flat and any(flat.is_waiting(index, used, self) for index in range(len(flat.parameters))):
            flat.average()
            return
        kept = self.release(lambda index, gradient: not (flat and flat.is_waiting(index, gradient, self)))
        Averaging(self._layout, kept.__getitem__, (), will_recur=True).finish([], [])


def _dense_gradient(parameters: Sequence[Tensor], index: int) -> Tensor | None:
    gradient = parameters[index].grad
    if gradient is not None and gradient.is_sparse:
        gradient = parameters[index].grad = gradient.to_dense()
    return gradient
