"""Starts each slice during the backward pass, as soon as its gradients and all before them have arrived."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from lightning_hpu._core.gradients.slices import Slices


class Overlap:
    """Watches the gradients of one buffer arrive.

    Reentrant checkpointing gives a shared weight several gradients in one pass, and nothing says which is the last.
    So the first pass is only watched, and a model that does this gets no early start.
    """

    def __init__(self, slices: Slices, parameters: Sequence[Tensor], views: Sequence[Tensor]) -> None:
        self._slices, self._parameters, self._views = slices, parameters, views
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(partial(self._arrive, index))
            for index, parameter in enumerate(parameters)
            if parameter.requires_grad
        ]
        self._is_watching, self._passes, self._has_repeats = False, 0, False
        self._arrived: set[int] = set()
        self._complete = 0  # how many gradients at the start of the buffer are final

    def begin(self) -> None:
        self._is_watching, self._arrived, self._complete = True, set(), 0

    def end(self) -> None:
        self._passes += self._is_watching
        self._is_watching = False

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _arrive(self, index: int, parameter: Tensor) -> None:
        if not self._is_watching or parameter.grad is not self._views[index]:  # `create_graph` replaces it
            return
        if index in self._arrived:
            self._has_repeats = True
            if self._slices.has_started(index):
                raise RuntimeError(
                    "A parameter got a second gradient in one backward pass, after the first had been sent. Use"
                    " `checkpoint(..., use_reentrant=False)`, or pass `overlap=False` to the strategy."
                )
        self._arrived.add(index)
        if self._passes and not self._has_repeats:
            # The last slice waits for the end, when it is known which parameters are unused.
            while self._complete < len(self._views) - 1 and self._is_final(self._complete):
                self._complete += 1
            self._slices.start(self._complete)

    def _is_final(self, index: int) -> bool:
        return index in self._arrived or not self._parameters[index].requires_grad
