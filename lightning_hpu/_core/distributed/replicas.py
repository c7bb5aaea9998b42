"""Keeps the ranks' copies of a model equal, as DDP does, except for what the model tells DDP to ignore."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from lightning_hpu._core import torch_internals
from lightning_hpu._core.parameters import require_initialized

_BUCKET_BYTES = 250 << 20


def local_parameters(model: nn.Module) -> set[int]:
    """The ids of those that each rank keeps to itself, such as its own experts."""
    return _ignored(model, model.named_parameters())


def _ignored(model: nn.Module, tensors: Iterable[tuple[str, Tensor]]) -> set[int]:
    names = torch_internals.names_ignored_by_ddp(model)
    return {id(tensor) for name, tensor in tensors if name in names}


def broadcast(model: nn.Module, *, parameters: bool = False) -> None:
    """Give every rank the buffers of rank 0, and if asked its parameters."""
    if parameters:
        require_initialized(model)
    tensors = [*(model.named_parameters() if parameters else ()), *model.named_buffers()]
    local = _ignored(model, tensors)
    _broadcast(tensor for _, tensor in tensors if id(tensor) not in local)


def with_one_loss(
    closure: Callable[[], Any], optimizer: Optimizer, average: Callable[[Tensor], Any]
) -> Callable[[], Any]:
    """L-BFGS branches on the closure's loss, and the ranks must take the same branch."""

    def averaged() -> Any:
        loss = closure()
        return None if loss is None else average(torch.as_tensor(loss).detach().clone())

    return averaged if isinstance(optimizer, LBFGS) else closure


class SavedBuffers:
    """The buffers that a checkpoint holds, such as running statistics. The others seldom change, and can be large."""

    def __init__(self, model: nn.Module) -> None:
        local = _ignored(model, model.named_buffers())
        self._slots = [
            (module, name)
            for module in model.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if torch_internals.is_saved_buffer(module, name) and id(buffer) not in local
        ]

    def broadcast(self) -> None:
        _broadcast(torch_internals.own_buffers(module)[name] for module, name in self._slots)


def _broadcast(tensors: Iterable[Tensor | None]) -> None:
    present = [tensor.detach() for tensor in tensors if tensor is not None]
    if present:
        torch_internals.broadcast_from_rank_zero(present, _BUCKET_BYTES)
