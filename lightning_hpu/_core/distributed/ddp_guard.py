"""Notices trained parameters that DDP does not average.

DDP hangs its hooks on each parameter's gradient accumulator. A move to another device or type makes a new accumulator,
and DDP then averages nothing and raises no error.
"""

from collections.abc import Iterable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.fabric.utilities.rank_zero import rank_zero_warn
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.optim import Optimizer

from lightning_hpu._core.distributed import replicas
from lightning_hpu._core.parameters import of_optimizers

# Not on the wrapper or the strategy, since an accumulator cannot be pickled.
_hooked: WeakKeyDictionary[nn.Module, dict[Tensor, Node | None]] = WeakKeyDictionary()


def watch(wrapper: Any) -> None:
    """Call this as soon as DDP has wrapped the model."""
    for earlier in _hooked.values():
        for parameter in wrapper.parameters():
            earlier.pop(parameter, None)
    if dist.get_world_size(wrapper.process_group) > 1:
        local = replicas.local_parameters(wrapper.module)
        shared = [parameter for parameter in wrapper.parameters() if id(parameter) not in local]
        _hooked[wrapper] = dict(zip(shared, _accumulators(shared), strict=True))


def check(optimizers: Iterable[Optimizer], *, averages_unfrozen: bool) -> None:
    """`averages_unfrozen` says whether the caller sees to parameters that were frozen when DDP wrapped them."""
    unseen = {
        parameter: before
        for hooked in _hooked.values()
        for (parameter, before), now in zip(hooked.items(), _accumulators(list(hooked)), strict=True)
        if now is not None and now is not before
    }
    for parameter in filter(unseen.__contains__, of_optimizers(optimizers) if unseen else ()):
        if unseen[parameter] is not None:
            raise MisconfigurationException(
                "Parameters were moved to another device or type after DDP had wrapped the model, and DDP no longer"
                " averages their gradients. Leave the model on the card and in its type, and convert a copy."
            )
        if not averages_unfrozen:  # no error, since the script may average them itself
            rank_zero_warn(
                "DDP does not average the gradients of parameters that were frozen when it wrapped the model, so the"
                ' ranks drift apart. Use `strategy="hpu_fast_ddp"`, which averages them.'
            )


def _accumulators(parameters: Sequence[Tensor]) -> list[Node | None]:
    """None for a frozen parameter. `get_gradient_edge` would launch an operator for each."""
    with torch.enable_grad():
        found: list[Node | None] = _Edges.apply(*parameters)
    return found


class _Edges(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *parameters: Tensor) -> list[Node | None]:
        return [node for node, _ in ctx.next_functions]
