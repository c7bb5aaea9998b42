"""Keeps the ranks' copies of a model equal, as DDP does, except for what the model tells DDP to ignore."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from lightning_hpu._core import torch_internals
from lightning_hpu._core.parallel.shards import local_part
from lightning_hpu._core.parameters import require_initialized

_BUCKET_BYTES = 250 << 20


def local_parameters(model: nn.Module) -> set[int]:
    """Return the ids of the parameters that each rank keeps to itself, such as its own experts."""
    return _ignored(model, model.named_parameters())


def _ignored(model: nn.Module, tensors: Iterable[tuple[str, Tensor]]) -> set[int]:
    names = torch_internals.names_ignored_by_ddp(model)
    return {id(tensor) for name, tensor in tensors if name in names}


def broadcast(model: nn.Module, *, parameters: bool = False, group: Any = None) -> None:
    """Give every rank the buffers of rank 0, and if asked its parameters."""
    if parameters:
        require_initialized(model)
    tensors = [*(model.named_parameters() if parameters else ()), *model.named_buffers()]
    local = _ignored(model, tensors)
    _broadcast((tensor for _, tensor in tensors if id(tensor) not in local), group)


class Buffers:
    """The places of a model's shared buffers. Finding them anew in each step would cost the host more than sharing."""

    def __init__(self, model: nn.Module, group: Any = None) -> None:
        self.group = group
        ignored = torch_internals.names_ignored_by_ddp(model)
        self._places = [
            (module, name)
            for path, module in model.named_modules()
            for name in torch_internals.own_buffers(module)
            if f"{path}.{name}".lstrip(".") not in ignored
        ]

    def broadcast(self) -> None:
        """Give every rank those of rank 0."""
        _broadcast((torch_internals.own_buffers(module).get(name) for module, name in self._places), self.group)


def _broadcast(tensors: Iterable[Tensor | None], group: Any) -> None:
    if group is not None and group.size() == 1:
        return
    # Unlike `detach()`, `data` leaves the version alone, so a graph that saved a buffer can still run backward.
    if shared := [local_part(tensor.data) for tensor in tensors if tensor is not None]:
        torch_internals.broadcast_from_rank_zero(shared, _BUCKET_BYTES, group)
