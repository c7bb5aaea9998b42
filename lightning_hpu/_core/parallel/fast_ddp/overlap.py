"""Starts each slice during the backward pass, as soon as its gradients and all before them have arrived."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from lightning_hpu._core.distributed.store import Exchange
from lightning_hpu._core.parallel.fast_ddp.packing import Packing
from lightning_hpu._core.parallel.fast_ddp.slices import Slices


class Overlap:
    """Watches the gradients of one buffer arrive.

    Reentrant checkpointing gives a shared weight several gradients in one pass, and nothing says which is the last.
    So the first pass is only watched, and a model that does this gets no early start.
    """

    def __init__(self, slices: Slices, packing: Packing, parameters: Sequence[Tensor]) -> None:
        self._slices, self._packing = slices, packing
        self.is_watching, self._passes, self._has_repeats = False, 0, False
        self._arrived: dict[int, None] = {}  # a set that keeps its order
        self._complete = 0  # how many gradients at the start of the buffer are final
        self._hooks: list[RemovableHandle] = []
        self.watch(parameters)

    def watch(self, parameters: Sequence[Tensor]) -> None:
        self.remove()
        self._parameters = parameters
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(partial(self._arrive, index))
            for index, parameter in enumerate(parameters)
            if parameter.requires_grad
        ]

    def agreed_order(self) -> list[int]:
        """Return the order of the last pass on the rank that saw the most gradients. The others come last."""
        seen = max(Exchange("arrivals").gather(list(self._arrived)), key=len)
        return list(dict.fromkeys([*seen, *range(len(self._parameters))]))

    @property
    def starts_early(self) -> bool:
        return self._passes > 0 and not self._has_repeats

    def begin(self) -> None:
        self.is_watching, self._arrived, self._complete = True, {}, 0

    def end(self) -> None:
        self._passes += self.is_watching
        self.is_watching = False

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _arrive(self, index: int, parameter: Tensor) -> None:
        # `create_graph` replaces a gradient.
        is_replaced = index not in self._packing and parameter.grad is not self._slices.views[index]
        if not self.is_watching or is_replaced or self._slices.is_loose(index):
            return
        if index in self._arrived:
            self._has_repeats = True
            if self._slices.has_started(index):
                raise RuntimeError(
                    "A parameter got a second gradient in one backward pass, after the first had been sent. Use"
                    " `checkpoint(..., use_reentrant=False)`, or pass `overlap=False` to the strategy."
                )
        self._arrived[index] = None
        if self.starts_early:
            # The last slice waits for the end, when it is known which parameters are unused.
            while self._complete < len(self._parameters) - 1 and self._is_final(self._complete):
                self._complete += 1
            for span in self._slices.due(self._complete):
                self._packing.pack(span)
                self._slices.start_next()

    def _is_final(self, index: int) -> bool:
        return index in self._arrived or not self._parameters[index].requires_grad
