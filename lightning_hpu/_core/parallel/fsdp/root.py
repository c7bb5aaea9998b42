"""The outermost unit of a sharded model, which knows when its weights must stay gathered."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lightning_hpu._core import torch_internals
from lightning_hpu._core.parallel.fsdp import _internals
from lightning_hpu._core.parallel.fsdp.edits import Link


class Root(nn.Module):
    """Holds the weights outside all blocks, gathered for a whole step, whatever that calls.

    FSDP frees a unit's weights after its backward pass. That is put off in two cases. A backward pass within a step
    leaves the rest of the step to run. And one with `create_graph=True`, as for a gradient penalty, leaves a graph that
    reads the weights at times unknown to FSDP.

    FSDP does not notice an error that cuts a pass short, so this unit ends such a pass for it.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        self.units: list[Any] = []  # itself among them
        self.links: list[Link] = []
        self.is_in_step = False
        self.has_backward_graph = False
        self._running_pass: Callable[[], Any] = lambda: None  # a weak reference that dies with the backward pass

    def run(self, step: Callable[[], Any], *, trains: bool) -> Any:
        """Run a step within this unit, with the present weights. Unless it `trains`, leave them sharded."""
        self.recover()
        if any(link.is_stale() for link in self.links):  # as after the step of an optimizer that we do not know
            self.reshard_all()
        try:
            output = self(step)
        finally:  # the step itself may have caught an error
            self._recover_from_forward()
        if not trains:  # no backward pass will
            self._reshard_units()
        return output

    def forward(self, step: Callable[[], Any]) -> Any:
        """Run a step. Its inputs stay out of sight, since FSDP would move to the card what was left on the host."""
        with self._stepping(True):
            output = step()
        if self.has_backward_graph:
            for unit in self.units:
                unit.unshard()
        return output

    def reshard_all(self) -> None:
        """Return all gathered weights to their shards."""
        self.recover()
        self.has_backward_graph = False
        self._choose_resharding()
        self._reshard_units()

    @torch.compiler.disable
    def recover(self, *_: Any) -> None:
        """End a backward pass that has failed, if there is one. Nobody tells us when a bare `loss.backward()` does."""
        if _internals.awaits_end_of_backward(self) and not (_is_in_backward() and self._running_pass()):
            self._abandon_backward()

    def enter_backward(self) -> None:
        """Clear away what errors have left, if a backward pass is about to reach its first unit."""
        self.recover()
        if not _internals.awaits_end_of_backward(self):
            for link in self.links:
                link.follow_zero_grad()

            def token() -> None:
                """Autograd holds this for as long as the pass runs."""

            torch_internals.after_this_backward_pass(token)
            self._running_pass = weakref.ref(token)

    def note_backward(self) -> None:
        """Take note that a backward pass has reached one of the units."""
        if torch.is_grad_enabled() and not self.has_backward_graph:  # that is `create_graph=True`
            self.has_backward_graph = True
            self._choose_resharding()
        elif self.has_backward_graph and not (self.is_in_step or torch_internals.backward_retains_graph()):
            torch_internals.after_this_backward_pass(self._end_last_backward)

    @contextmanager
    def last_backward(self, loss: Tensor) -> Iterator[Tensor]:
        """Surround the backward pass that ends a step, after which the weights are sharded again."""
        if self.is_in_step or self.has_backward_graph:  # the pass may not start from an output that FSDP has seen
            loss = self(lambda: loss)
        try:
            with self._stepping(False):
                yield loss
        except BaseException:
            self._abandon_backward()
            raise
        self._end_last_backward()

    def _abandon_backward(self: Any) -> None:
        _internals.abandon_pass(self)
        for link in self.links:
            link.drop_local_gradient()
        self.reshard_all()
        if self.is_in_step:
            self.unshard()

    @torch.compiler.disable
    def _recover_from_forward(self) -> None:
        self.recover()
        if not (self.is_in_step or _is_in_backward() or all(map(_internals.is_idle, self.units))):
            _internals.abandon_pass(self)
            self._reshard_units()
            for link in self.links:
                link.watch_for_zero_grad()

    def _reshard_units(self) -> None:
        if not self.has_backward_graph:
            for unit in self.units:
                unit.reshard()

    def _end_last_backward(self) -> None:
        if self.has_backward_graph:
            self.reshard_all()

    @contextmanager
    def _stepping(self, is_in_step: bool) -> Iterator[None]:
        before, self.is_in_step = self.is_in_step, is_in_step
        self._choose_resharding()
        try:
            yield
        finally:
            self.is_in_step = before
            self._choose_resharding()

    def _choose_resharding(self) -> None:
        for unit in self.units:
            unit.set_reshard_after_backward(not (self.is_in_step or self.has_backward_graph), recurse=False)


def _is_in_backward() -> bool:
    return torch_internals.current_backward_pass() != -1
