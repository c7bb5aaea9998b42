"""Adds a whole slice's gradients into their views with one foreach call, where autograd would launch one for each."""

from collections.abc import Iterable

import torch
from torch import Tensor

from lightning_hpu._core import torch_internals


class Packing:
    """Collects the gradients that autograd hands over, as it does for a parameter that has no `grad`.

    One that was ever unused does not wait again. So the lists settle, and a card compiles them only once.
    """

    def __init__(self) -> None:
        self._waiting: dict[int, tuple[Tensor, Tensor]] = {}  # a parameter and its view, which holds zeros
        self._ever_unused: set[int] = set()

    def __contains__(self, index: int) -> bool:
        return index in self._waiting

    def admit(self, index: int, parameter: Tensor, view: Tensor) -> bool:
        # The bridge writes a strided view by rewriting its whole storage, which the views of one launch would share.
        if not (parameter.requires_grad and view.is_contiguous()) or id(parameter) in self._ever_unused:
            return False
        self._waiting[index] = parameter, view
        return True

    def note_unused(self, parameters: Iterable[Tensor]) -> None:
        self._ever_unused.update(map(id, parameters))

    def pack(self, indices: range) -> None:
        if not self._waiting:
            return
        pairs = [self._waiting.pop(index) for index in indices if index in self._waiting]
        pairs = [(parameter, view) for parameter, view in pairs if parameter.grad is not None]
        if pairs:
            with torch.no_grad():
                torch_internals.foreach_add_([view for _, view in pairs], [parameter.grad for parameter, _ in pairs])
        for parameter, view in pairs:
            parameter.grad = view
