"""What fast DDP and FSDP put around a model. As with DDP, Fabric then sends a LightningModule's steps through it."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from typing_extensions import override

from .._lightning import BackwardSyncControl


class Wrapper(nn.Module):
    module: nn.Module
    syncs = True  # whether a backward pass averages the gradients

    def set_sync(self, syncs: bool) -> None:
        self.syncs = syncs


def unwrap(module: nn.Module) -> nn.Module:
    return module.module if isinstance(module, Wrapper | DistributedDataParallel) else module


class SyncControl(BackwardSyncControl):
    @contextmanager
    @override
    def no_backward_sync(self, module: nn.Module, enabled: bool) -> Iterator[None]:
        assert isinstance(module, Wrapper)
        before = module.syncs
        module.set_sync(before and not enabled)
        try:
            yield
        finally:
            module.set_sync(before)
