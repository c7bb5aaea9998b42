"""A key-value cache that is allocated once, and in which every row has a position of its own."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer

from .search import fill_slots


def cache_argument(model: nn.Module) -> str:
    """The name under which this model takes its cache, which depends on the version of Transformers."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def keys_and_values(cache: Cache) -> list[Tensor]:
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]


class KeyValueCache:
    """Per layer, keys and values of shape [slots * beams, heads, size, width].

    Each is kept as a table [places, width]. A card's compiler writes in place only by one `index_copy_` on a whole
    tensor, and would copy the cache for anything else.
    """

    def __init__(self, slots: int, beams: int, size: int) -> None:
        self._rows, self._beams, self._size = slots * beams, beams, size
        self._tables: list[Tensor] = []

    def admit(self, slots: Tensor, prefilled: Sequence[Tensor]) -> None:
        """Start these slots with the `keys_and_values` of their prompts."""
        # Only now are heads and number format known: tensor parallelism and autocast change them.
        if not self._tables:
            self._tables = [new.new_zeros(self._rows * new.shape[1] * self._size, new.shape[3]) for new in prefilled]
        for table, new in zip(self._tables, prefilled, strict=True):
            fill_slots(self.first(table, new.shape[2]), slots, new, self._beams)

    def for_step(self, position: Tensor, parents: Tensor | None, window: int, seen: Tensor | int) -> DynamicCache:
        """What the model is given to add one token per row, at `position` [rows, 1].

        It attends to the first `window` places, and takes `seen` for the number of earlier tokens.
        """
        if parents is not None:
            for table in self._tables:
                used = self.first(table, window)
                used.copy_(used.index_select(0, parents))
        lengths = dict.fromkeys(len(table) for table in self._tables)
        places = {length: self._places(position, length) for length in lengths}
        pairs = zip(self._tables[::2], self._tables[1::2], strict=True)
        cache = DynamicCache()
        cache.layers = [_Layer(self, pair, places[len(pair[0])], window, seen) for pair in pairs]
        return cache

    def first(self, table: Tensor, window: int) -> Tensor:
        """A view [rows, heads, window, width]."""
        whole = table.view(self._rows, -1, self._size, table.shape[1])
        return whole if window == self._size else whole[:, :, :window]

    def _places(self, position: Tensor, length: int) -> Tensor:
        """Where each row's and head's new token lies in a table of this length."""
        starts = torch.arange(0, length, self._size, device=position.device)
        return (starts.view(self._rows, -1) + position).view(-1)


class _Layer(DynamicLayer):
    is_compileable = True  # or Transformers reads the mask back, to see whether it can do without

    def __init__(
        self, cache: KeyValueCache, tables: tuple[Tensor, Tensor], places: Tensor, window: int, seen: Tensor | int
    ) -> None:
        self.keys, self.values = (cache.first(table, window) for table in tables)
        self.is_initialized = True
        self._cache, self._tables, self._places, self._window, self._seen = cache, tables, places, window, seen

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        for table, new in zip(self._tables, (key_states, value_states), strict=True):
            table.index_copy_(0, self._places, new.reshape(-1, table.shape[1]).to(table.dtype))
        self.keys, self.values = (self._cache.first(table, self._window) for table in self._tables)
        return self.keys, self.values

    def get_seq_length(self, *args: Any) -> Any:
        return self._seen

    def get_max_cache_shape(self) -> int:
        return self._window

    def get_mask_sizes(self, *args: Any) -> tuple[int, int]:
        return self._window, 0
