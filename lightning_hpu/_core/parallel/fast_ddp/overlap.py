"""Starts each slice during the backward pass, as soon as its gradients and all before them have arrived."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from lightning_hpu._core.distributed.store import Exchange
from lightning_hpu._core.parallel.fast_ddp.slices import Averaging


class Overlap:
    """Watches the gradients of one layout arrive.

    Reentrant checkpointing gives a shared weight several gradients in one pass, and nothing says which is the last.
    So the first pass is only watched, and a model that does this gets no early start.
    """

    def __init__(self) -> None:
        self._averaging: Averaging | None = None  # during a pass that is watched
        self._has_watched = self._has_repeats = False
        self._arrived: dict[int, None] = {}  # a set that keeps its order
        self._complete = 0  # how many of the first gradients are final
        self._hooks: list[RemovableHandle] = []

    def watch(self, parameters: Sequence[Tensor], ends: Sequence[int]) -> None:
        """Hook these parameters in place of any earlier ones. `ends` says after how many each slice ends."""
        self.remove()
        self._parameters, self._ends = parameters, ends
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(partial(self._arrive, index))
            for index, parameter in enumerate(parameters)
            if parameter.requires_grad
        ]

    def agreed_order(self) -> list[int]:
        """Return the order of the last pass on the rank that saw the most gradients. The others come last."""
        seen = max(Exchange("arrivals").gather(list(self._arrived)), key=len)
        return list(dict.fromkeys([*seen, *range(len(self._parameters))]))

    def begin(self, averaging: Averaging) -> None:
        self._averaging, self._arrived, self._complete = averaging, {}, 0

    def end(self) -> None:
        self._has_watched |= self._averaging is not None
        self._averaging = None

    def remove(self) -> None:
        self._averaging = None
        for hook in self._hooks:
            hook.remove()

    def _arrive(self, index: int, _: Tensor) -> None:
        if (averaging := self._averaging) is None:
            return
        if index in self._arrived:
            self._has_repeats = True
            if averaging.started and index < self._ends[averaging.started - 1]:
                raise RuntimeError(
                    "A parameter got a second gradient in one backward pass, after the first had been sent. Use"
                    " `checkpoint(..., use_reentrant=False)`, or pass `overlap=False` to the strategy."
                )
        self._arrived[index] = None
        if self._has_watched and not self._has_repeats:
            # The last slice waits for the end, when it is known which parameters are unused.
            while self._complete < len(self._parameters) - 1 and self._is_final(self._complete):
                self._complete += 1
            while self._ends[averaging.started] <= self._complete:
                averaging.start_next()

    def _is_final(self, index: int) -> bool:
        return index in self._arrived or not self._parameters[index].requires_grad
