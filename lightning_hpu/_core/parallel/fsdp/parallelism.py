"""The order of a step under FSDP."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_hpu._core import parameters
from lightning_hpu._core.parallel.base import Closure
from lightning_hpu._core.parallel.fsdp import clipping, sharder
from lightning_hpu._core.parallel.ranks import SharingBuffers
from lightning_hpu._core.parallel.wrapper import Wrapper
from lightning_hpu._core.runtime import Runtime

_ROOT = "_fsdp_root"  # where a sharded model keeps its outermost unit, for the next Trainer


class FSDP(SharingBuffers):
    """Shards weights, gradients and optimizer state. Between steps, `parameters()` are the shards."""

    name = "FSDP"

    def __init__(self, runtime: Runtime, options: sharder.Sharder) -> None:
        super().__init__(runtime)
        self.sharder = options

    @property
    @override
    def traits(self) -> list[str]:
        is_split = self.sharder.mesh is not None and self.sharder.mesh.size() > 1
        return [*super().traits, "sharded weights", "FSDP", *(["FSDP on several cards"] if is_split else [])]

    @override
    def explain(self, error: Exception) -> str | None:
        return sharder.explain(error)

    @override
    def connect(self, nodes: int, cards_per_node: int) -> None:
        self.sharder.connect(nodes, cards_per_node)

    @override
    def move_to_card(self, module: nn.Module) -> None:
        """Move only a module without weights. Weights reach the card unit by unit, as they are sharded."""
        if next(module.parameters(), None) is None:
            super().move_to_card(module)

    @override
    def _wrap(self, module: nn.Module) -> Wrapper:
        if _ROOT not in vars(module):
            with parameters.replacing(module):
                vars(module)[_ROOT] = self.sharder.shard(module, self.runtime.precision)
        parameters.refuse_steps_on_replaced()
        sharder.move_metrics(module)
        return ShardedModel(vars(module)[_ROOT])

    @override
    def clip_by_norm(
        self, optimizer: Optimizer, weights: Iterable[Tensor], max_norm: float, norm_type: float = 2.0
    ) -> Tensor:
        return clipping.clip_by_norm(weights, max_norm, norm_type)

    @override
    def step(self, optimizer: Optimizer, closure: Closure | None, run: Callable[[Any], Any]) -> Any:
        self._reshard()  # or weights that were gathered before the step would serve the next pass
        return super().step(optimizer, closure, run)

    @override
    def release(self) -> None:
        self._reshard()
        super().release()

    def _reshard(self) -> None:
        for wrapper in self.wrappers:
            wrapper.root.reshard_all()


class ShardedModel(Wrapper):
    """Calls the model within its outermost unit."""

    def __init__(self, root: Any) -> None:
        super().__init__(root.module)
        self.root: Any
        vars(self)["root"] = root  # not as a second child, so that parameters keep the names that DDP gives them

    @override
    def set_sync(self, syncs: bool) -> None:
        super().set_sync(syncs)
        self.root.set_requires_gradient_sync(syncs)

    @override
    def run(self, *args: Any, **kwargs: Any) -> Any:
        output = self.root(lambda: self.module(*args, **kwargs))
        if not torch.is_grad_enabled():
            self.root.reshard()  # no backward pass will
        return output
