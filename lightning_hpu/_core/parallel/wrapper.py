"""The module that a parallelism puts around a model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_hpu._core import torch_internals
from lightning_hpu._core.parallel import replicas
from lightning_hpu._core.parameters import of_optimizers


class Wrapper(nn.Module):
    """Has `module` and `no_sync`, as DDP has. Fabric sends every call of the model through it.

    `on_backward` is called at the end of a backward pass that reached the model past the parallelism, as a bare
    `loss.backward()` does.
    """

    def __init__(self, module: nn.Module, *, shares_buffers: bool = True, buffer_group: Any = None) -> None:
        super().__init__()
        self.module = module
        self.syncs = True  # whether a backward pass averages the gradients
        self.is_in_known_backward = self.was_reached = self.has_optimizer = False
        self.on_backward: Callable[[Any], None] | None = None
        self._shared = replicas.Buffers(module, buffer_group) if shares_buffers else None
        self._ids = set(map(id, module.parameters()))
        self._noticed_pass: int | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the link to the parallelism, which does not know a copy."""
        return {**super().__getstate__(), "on_backward": None}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        output = self.run(*args, **kwargs)
        if torch.is_grad_enabled():
            self._watch(output)
        return output

    def run(self, *args: Any, **kwargs: Any) -> Any:
        """Call the model."""
        return self.module(*args, **kwargs)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Let gradients add up on each rank meanwhile."""
        before = self.syncs
        self.set_sync(False)
        try:
            yield
        finally:
            self.set_sync(before)

    def set_sync(self, syncs: bool) -> None:
        self.syncs = syncs

    def is_trained_by(self, *optimizers: Optimizer) -> bool:
        return any(id(parameter) in self._ids for parameter in of_optimizers(optimizers))

    def share_buffers(self) -> None:
        """Give every rank the buffers of rank 0, or of the first rank in `buffer_group`."""
        if self._shared is not None:
            replicas.broadcast(self.module, group=self._shared.group)

    def share_known_buffers(self) -> None:
        """Do so quickly, as each step does, for the buffers that the model had when it was set up."""
        if self._shared is not None:
            self._shared.broadcast()

    @torch.compiler.disable
    def _watch(self, output: Any) -> None:
        def watch(tensor: Tensor) -> Tensor:
            if tensor.grad_fn is not None:
                tensor.register_hook(self._notice_backward)
            return tensor

        apply_to_collection(output, Tensor, watch, allow_frozen=True)

    def _notice_backward(self, _: Tensor) -> None:
        self.was_reached = True
        if not self.is_in_known_backward and self._noticed_pass != torch_internals.current_backward_pass():
            self._noticed_pass = torch_internals.current_backward_pass()
            torch_internals.after_this_backward_pass(partial(self._end_backward, self._gradient_versions()))

    def _end_backward(self, versions_before: list[tuple[int, int]]) -> None:
        if self.on_backward and self._gradient_versions() != versions_before:  # `torch.autograd.grad` changes none
            self.on_backward(self)

    def _gradient_versions(self) -> list[tuple[int, int]]:
        with torch_internals.without_subclass_functions():
            gradients = (parameter.grad for parameter in self.module.parameters())
            return [(id(gradient), torch_internals.version(gradient)) for gradient in gradients if gradient is not None]


def unwrap(module: nn.Module) -> nn.Module:
    """Return the user's model."""
    return module.module if isinstance(module, Wrapper | DistributedDataParallel) else module
