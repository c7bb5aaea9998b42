"""A key-value cache that is allocated once, and in which every row has a position of its own."""

import inspect
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer

from .search import fill_slots


def cache_argument(model: nn.Module) -> str:
    """The name under which this model takes its cache, which depends on the version of Transformers."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def keys_and_values(cache: Cache) -> list[Tensor]:
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]


class KeyValueCache:
    """Per layer, keys and values of shape [slots * beams, heads, size, width]."""

    def __init__(self, slots: int, beams: int, size: int) -> None:
        self._rows, self._beams, self._size = slots * beams, beams, size
        self._tensors: list[Tensor] = []

    def admit(self, slots: Tensor, prefilled: Sequence[Tensor]) -> None:
        """Start these slots with the `keys_and_values` of their prompts."""
        # Only now are heads and number format known: tensor parallelism and autocast change them.
        if not self._tensors:
            self._tensors = [new.new_zeros(self._rows, new.shape[1], self._size, new.shape[3]) for new in prefilled]
        for tensor, new in zip(self._tensors, prefilled, strict=True):
            fill_slots(_first(tensor, new.shape[2]), slots, new, self._beams)

    def for_step(self, position: Tensor, parents: Tensor | None, window: int, seen: Tensor | int) -> DynamicCache:
        """What the model is given to add one token per row, at `position` [rows, 1].

        It attends to the first `window` places, and takes `seen` for the number of earlier tokens.
        """
        if parents is not None:
            for tensor in self._tensors:
                used = _first(tensor, window)
                used.copy_(used.index_select(0, parents))
        index, pairs = position[:, :, None, None], zip(self._tensors[::2], self._tensors[1::2], strict=True)
        cache = DynamicCache()
        cache.layers = [_Layer(keys, values, index, window, seen) for keys, values in pairs]
        return cache


class _Layer(DynamicLayer):
    is_compileable = True  # or Transformers reads the mask back, to see whether it can do without

    def __init__(self, keys: Tensor, values: Tensor, index: Tensor, window: int, seen: Tensor | int) -> None:
        self.keys, self.values, self.is_initialized = keys, values, True
        self._index, self._window, self._seen = index, window, seen

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        for tensor, new in ((self.keys, key_states), (self.values, value_states)):
            tensor.scatter_(2, self._index.expand_as(new), new.to(tensor.dtype))
        return _first(self.keys, self._window), _first(self.values, self._window)

    def get_seq_length(self, *args: Any) -> Any:
        return self._seen

    def get_max_cache_shape(self) -> int:
        return self._window

    def get_mask_sizes(self, *args: Any) -> tuple[int, int]:
        return self._window, 0


def _first(tensor: Tensor, places: int) -> Tensor:
    return tensor if places == tensor.shape[2] else tensor[:, :, :places]
