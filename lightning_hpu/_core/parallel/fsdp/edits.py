"""While a unit runs, its parameters are gathered copies. This makes edits and hooks on either hold for both."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_hpu._core import patching, torch_internals
from lightning_hpu._core.parallel import shards
from lightning_hpu._core.parallel.fsdp import _internals
from lightning_hpu._core.parallel.fsdp.guard import GradientShard, Shard


class _GatheredParameter(nn.Parameter):
    """A change through `.data` does not show in a tensor's version, so this notes that `.data` was asked for."""

    may_have_changed = False

    @property
    def data(self) -> Tensor:
        self.may_have_changed = True
        return super().data

    @data.setter
    def data(self, values: Tensor) -> None:
        self.data.copy_(values.detach())  # FSDP gathers into this memory, so it must stay


class Link:
    """Joins a shard and its gathered copy, and guards the shard and its gradients."""

    def __init__(self, group: Any, fsdp_param: Any) -> None:
        self._group, self._fsdp_param = group, fsdp_param
        self._gathered: Any = None
        self._version = 0
        self._shard_version: int | None = None  # while it is gathered
        self._watched: tuple[Tensor, int] | None = None  # the shard's gradient after an error, and its version
        self._is_trained = fsdp_param.sharded_param.requires_grad
        patching.replace(fsdp_param, "to_unsharded", self._gather)
        patching.replace(fsdp_param, "to_sharded", self._release)
        Shard.adopt(fsdp_param.sharded_param)
        patching.replace(fsdp_param, "to_sharded_dtensor", lambda stock, local: GradientShard.adopt(stock(local)))

    def share_requires_grad(self) -> None:
        """Freeze or unfreeze both, if that has been done to either."""
        pair = [self._fsdp_param.sharded_param, *([] if self._gathered is None else [self._gathered])]
        if any(parameter.requires_grad != self._is_trained for parameter in pair):
            self._is_trained = not self._is_trained
            for parameter in pair:
                parameter.requires_grad_(self._is_trained)
            if self._is_trained:
                _internals.choose_gradient_types(self._group)

    def is_stale(self) -> bool:
        """Whether the shard has been changed in place since its present copy was gathered."""
        return self._shard_version not in (None, torch_internals.version(self._fsdp_param.sharded_param))

    def drop_local_gradient(self) -> None:
        """Discard the gradient that is not averaged yet. It lies with the gathered copy, beyond `zero_grad`."""
        self._fsdp_param.unsharded_accumulated_grad = None
        if self._gathered is not None:
            self._gathered.grad = None

    def watch_for_zero_grad(self) -> None:
        """Give the shard a gradient for `zero_grad` to clear, if the gathered copy has one."""
        self.follow_zero_grad()
        shard, local = self._fsdp_param.sharded_param, self._fsdp_param.unsharded_accumulated_grad
        if local is not None or (self._gathered is not None and self._gathered.grad is not None):
            if shard.grad is None:
                shard.grad = self._fsdp_param.to_sharded_dtensor(torch.zeros_like(shards.local_part(shard)))
            self._watched = shard.grad, torch_internals.version(shard.grad)

    def follow_zero_grad(self) -> None:
        """Discard the gathered copy's gradient if the shard's has been cleared since `watch_for_zero_grad`."""
        if self._watched is not None:
            (gradient, version), self._watched = self._watched, None
            if self._fsdp_param.sharded_param.grad is not gradient or torch_internals.version(gradient) != version:
                self.drop_local_gradient()

    def _gather(self, stock: Callable[[], None]) -> None:
        self.share_requires_grad()
        stock()
        gathered = self._fsdp_param.unsharded_param
        if type(gathered) is nn.Parameter:
            gathered.__class__ = _GatheredParameter
        self._gathered = self._fsdp_param.unsharded_param
        self._gathered.may_have_changed = False
        # These hooks are for the whole gradient. FSDP itself calls those that come after accumulation.
        torch_internals.share_gradient_hooks(self._fsdp_param.sharded_param, self._gathered)
        self._version = torch_internals.version(self._gathered)
        self._shard_version = torch_internals.version(self._fsdp_param.sharded_param)

    def _release(self, stock: Callable[[], None]) -> None:
        self.share_requires_grad()
        gathered, self._shard_version = self._gathered, None
        if type(gathered) is _GatheredParameter and (
            gathered.may_have_changed or torch_internals.version(gathered) != self._version
        ):
            with torch.no_grad():
                sharded = self._fsdp_param.sharded_param
                shard = shards.local_part(sharded)
                shards.take_changes(shard, shards.local_part(shards.split_like(gathered, sharded)))
        stock()


def link(root: nn.Module) -> dict[Any, list[Link]]:
    """Link each shard of the model to its gathered copy, and return the links of each group."""
    return {group: [Link(group, each) for each in group.fsdp_params] for group in _internals.groups(root)}
