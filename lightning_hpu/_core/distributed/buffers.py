"""Keeps a model's buffers equal on all ranks, as DDP does."""

from collections.abc import Iterable

from torch import Tensor, nn

from lightning_hpu._core import torch_internals

_BUCKET_BYTES = 250 << 20


class SavedBuffers:
    """The buffers that a checkpoint holds, such as running statistics. The others seldom change, and can be large."""

    def __init__(self, model: nn.Module) -> None:
        self._slots = [
            (module, name)
            for module in model.modules()
            for name, _ in module.named_buffers(recurse=False)
            if torch_internals.is_saved_buffer(module, name)
        ]

    def broadcast(self) -> None:
        broadcast(torch_internals.own_buffers(module)[name] for module, name in self._slots)


def broadcast(tensors: Iterable[Tensor | None]) -> None:
    """Give every rank the values of rank 0."""
    present = [tensor.detach() for tensor in tensors if tensor is not None]
    if present:
        torch_internals.broadcast_from_rank_zero(present, _BUCKET_BYTES)
