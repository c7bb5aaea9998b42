"""Moves and shares the batches of Fabric's loaders, since they and `to_device` never ask the strategy.

Fabric does not wait for a copy, and the bridge may read the source long after the call has returned. Fabric also
takes no loader but a `DataLoader`.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from lightning_hpu._core.distributed.loaders import LoopReader
from lightning_hpu.data import StaticLoader

from . import _internals
from ._lightning import Fabric, FabricDataLoader, Strategy
from .strategies.card_hooks import CardHooks


class StrategyLoader(FabricDataLoader):
    """Has the strategy move each batch to `device`, unless that is None, and keeps the ranks together in training."""

    def __init__(self, loader: Any, strategy: Strategy, device: torch.device | None) -> None:
        super().__init__(loader)
        self._strategy, self._target = strategy, device
        self._reader: LoopReader | None = None
        has_ranks = dist.is_initialized() and dist.get_world_size() > 1
        if has_ranks and isinstance(strategy, CardHooks):
            calls = functools.partial(getattr, strategy, "training_calls")
            self._reader = LoopReader(loader, calls, needs_all_ranks=strategy.shards_weights)

    @property
    def device(self) -> torch.device | None:
        return self._target

    def __getattr__(self, name: str) -> Any:
        """Give the loader's methods, such as `set_epoch` and `state_dict`. Fabric copies only its attributes."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._dataloader, name)

    def __len__(self) -> int:
        return super().__len__() if self._reader is None else len(self._reader)

    def __iter__(self) -> Iterator[Any]:
        loader: Any = self._dataloader
        batches = loader.next_epoch() if isinstance(loader, StaticLoader) else super().__iter__()
        for count, batch in enumerate(batches if self._reader is None else self._reader.read(batches), start=1):
            if self._target is not None:
                batch = self._strategy.batch_to_device(batch, self._target)
            elif isinstance(self._strategy, CardHooks):
                self._strategy.parallelism.note_batch(batch)
            if isinstance(self._strategy, CardHooks):
                self._strategy.runtime.mark_step()  # keeps what the last step left behind out of this one's graph
            yield batch
            if isinstance(self._strategy, CardHooks) and self._strategy.ends_pass and self._strategy.ends_pass(count):
                break
        if isinstance(self._strategy, CardHooks):
            self._strategy.runtime.counters.check()


def install() -> None:
    stock_setup, stock_to_device = Fabric.setup_dataloaders, Fabric.to_device

    def setup_one(fabric: Fabric, loader: Any, options: dict[str, Any]) -> Any:
        if isinstance(loader, StaticLoader):  # it shares its samples among the ranks itself
            _internals.require_launched(fabric)
            return StrategyLoader(
                loader, fabric.strategy, fabric.device if options.get("move_to_device", True) else None
            )
        wrapped: Any = stock_setup(fabric, loader, **options)
        if not isinstance(fabric.strategy, CardHooks):
            return wrapped
        return StrategyLoader(_internals.unwrap_loader(wrapped), fabric.strategy, wrapped.device)

    @functools.wraps(stock_setup)
    def setup_dataloaders(fabric: Fabric, *loaders: Any, **options: Any) -> Any:
        if not loaders:
            return stock_setup(fabric, **options)
        wrapped = [setup_one(fabric, loader, options) for loader in loaders]
        return wrapped[0] if len(wrapped) == 1 else wrapped

    @functools.wraps(stock_to_device)
    def to_device(fabric: Fabric, obj: Any) -> Any:
        if isinstance(fabric.strategy, CardHooks):
            if not isinstance(obj, nn.Module):
                return fabric.strategy.batch_to_device(obj)
            fabric.strategy.runtime.counters.watch(obj)  # such as a metric
        return stock_to_device(fabric, obj)

    Fabric.setup_dataloaders = setup_dataloaders  # type: ignore[method-assign, assignment]
    Fabric.to_device = to_device  # type: ignore[method-assign, assignment]
