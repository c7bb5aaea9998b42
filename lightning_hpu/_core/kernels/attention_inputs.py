"""One call of attention, put as the card's fused kernel wants it."""

from collections import deque
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from lightning_hpu._core import bridge, torch_internals
from lightning_hpu._core.kernels.attention_recipes import layout, run_kernel

# The kernel takes the softmax in slices, and one of nothing but -inf is NaN.
_LOWEST = -1e9
# Of one plane [queries, keys]. Beyond it the kernel's offsets wrap.
MOST_MASK_BYTES = 2**31 - 1


class _Tile(NamedTuple):
    rows: slice
    mask: Tensor
    sees_nothing: Tensor


# Each mask with what else its tiles depend on, until a backward pass ends. Layers may take turns with several masks.
prepared_masks: deque[tuple[Tensor, Hashable, list[_Tile]]] = deque(maxlen=4)
_given_tile: ContextVar[_Tile | None] = ContextVar("given_tile", default=None)


def forget_masks_after_backward(_: Tensor) -> None:
    """Serve as a gradient hook. A checkpoint needs the masks until the pass ends."""
    torch_internals.after_this_backward_pass(prepared_masks.clear)


@contextmanager
def prepared_as(additive: Tensor, sees_nothing: Tensor) -> Iterator[None]:
    """Have the attention within take this one tile for its mask."""
    token = _given_tile.set(_Tile(slice(None), additive, sees_nothing))
    try:
        yield
    finally:
        _given_tile.reset(token)


@dataclass
class Attention:
    """The arguments of `scaled_dot_product_attention`."""

    query: Tensor  # [batch, heads, queries, width]
    key: Tensor  # [batch, key heads, keys, width]
    value: Tensor
    mask: Tensor | None
    dropout: float
    is_causal: bool
    scale: float | None
    enable_gqa: bool
    keeps_scores: bool = False  # for the backward pass, which would otherwise work them out again

    def kind(self, *, with_sizes: bool) -> Hashable:
        """Without sizes, it tells of batch and lengths only whether they are 1, and whether the scores are square."""
        given = [x for x in (self.query, self.key, self.value, self.mask) if x is not None]
        query, key, value = self.kernel_inputs()
        heads_and_widths = query.shape[1], key.shape[1], key.shape[3], value.shape[3]
        forms = [(x.dtype, x.is_contiguous(), *(size if with_sizes else size > 1 for size in x.shape)) for x in given]
        layouts = [layout(x) for x in (query, key, value) if with_sizes]
        return self.is_causal, self.keeps_scores, query.shape[2] == key.shape[2], heads_and_widths, *forms, *layouts

    def kernel_inputs(self) -> tuple[Tensor, Tensor, Tensor]:
        return _four_dimensions(self.query), _four_dimensions(self.key), _four_dimensions(self.value)

    def fits_kernel(self) -> bool:
        """Whatever does not, the plain path computes or refuses."""
        inputs = (self.query, self.key, self.value)
        if not all(2 <= x.dim() == self.query.dim() <= 4 and x.numel() for x in inputs) or not 0 <= self.dropout < 1:
            return False
        if any(x.dtype != self.query.dtype or x.device != self.query.device for x in inputs):
            return False
        query, key, value = self.kernel_inputs()
        batch, heads, queries, width = query.shape
        key_heads, keys = key.shape[1:3]
        if key.shape != (batch, key_heads, keys, width) or value.shape[:3] != key.shape[:3]:
            return False
        if not (key_heads in (1, heads) or (self.enable_gqa and heads % key_heads == 0)):
            return False
        return self.mask is None or self._mask_fits(self.mask, (batch, heads, queries, keys))

    def _mask_fits(self, mask: Tensor, scores: tuple[int, ...]) -> bool:
        if mask.dim() > self.query.dim() or mask.device != self.query.device:
            return False
        broadcasts = all(size in (1, full) for size, full in zip(_four_dimensions(mask).shape, scores, strict=True))
        return broadcasts and mask.dtype in (torch.bool, torch.float32, self.query.dtype)

    def plain(self) -> Tensor:
        inputs = self.query, self.key, self.value, self.mask, self.dropout, self.is_causal
        with sdpa_kernel(SDPBackend.MATH):  # newer bridges could choose the fused kernel themselves
            return F.scaled_dot_product_attention(*inputs, scale=self.scale, enable_gqa=self.enable_gqa)

    def fused(self) -> Tensor:
        query, key, _ = self.kernel_inputs()
        # The kernel's own triangle is for square scores without a mask.
        if self.mask is None and (not self.is_causal or query.shape[2] == key.shape[2]):
            output = self._run(query, None, self.is_causal)
        else:
            tiles, parts = self.tiles(), []
            for rows, additive, sees_nothing in tiles:
                queries = query if len(tiles) == 1 else query[:, :, rows]
                parts.append(self._run(queries, additive, False).masked_fill(sees_nothing, 0))  # as PyTorch
            output = parts[0] if len(parts) == 1 else torch.cat(parts, 2)
        return output if self.query.dim() == 4 else output.view(output.shape[-self.query.dim() :])

    def _run(self, query: Tensor, mask: Tensor | None, is_causal: bool) -> Tensor:
        """In decoding, the heads that share a key go in as so many queries of one head, so the key is read once."""
        _, key, value = self.kernel_inputs()
        batch, heads, queries, width = query.shape
        folds = queries == 1 and key.shape[1] < heads and not is_causal and (mask is None or mask.shape[1] == 1)
        query = query.reshape(batch, key.shape[1], -1, width) if folds else query
        output = run_kernel(query, key, value, mask, self.dropout, is_causal, self.scale, not self.keeps_scores)
        return output.reshape(batch, heads, 1, -1) if folds else output

    @staticmethod
    def is_padding(additive_mask: Tensor) -> Tensor:
        """Tell for each query whether all keys are masked."""
        return (additive_mask <= _LOWEST / 2).all(-1, keepdim=True)

    def tiles(self) -> list[_Tile]:
        """Prepare the mask, in as few tiles as the kernel allows. Layers with one mask share the result."""
        if (tile := _given_tile.get()) is not None and tile.mask.dtype == self.query.dtype:
            return [tile]
        is_recorded = torch_internals.is_traced(self.query) or bridge.is_capturing()
        mask, key = self.mask, None
        if mask is not None and self.query.requires_grad and not (is_recorded or mask.is_inference()):
            shapes = len(self.kernel_inputs()[0]), self.query.shape[-2], self.key.shape[-2]
            key = torch_internals.version(mask), layout(mask), mask.dtype, self.query.dtype, self.is_causal, shapes
            for earlier, its_key, tiles in prepared_masks:
                if its_key == key and torch_internals.share_memory(earlier, mask):  # each layer may take its own view
                    return tiles
        queries = self.query.shape[-2]
        step = MOST_MASK_BYTES // (self.key.shape[-2] * self.query.element_size())
        tiles = [self._tile(slice(start, min(start + step, queries))) for start in range(0, queries, step)]
        if key and mask is not None:
            prepared_masks.append((mask, key, tiles))
        return tiles

    def _tile(self, rows: slice) -> _Tile:
        """Make these queries' mask additive and finite, in a shape that the kernel takes."""
        mask, dtype = self.whole_mask(rows), self.query.dtype
        is_hidden = ~mask if mask.dtype == torch.bool else mask == -torch.inf
        bias = torch.zeros_like(mask, dtype=dtype) if mask.dtype == torch.bool else mask.clamp(min=_LOWEST).to(dtype)
        bias.masked_fill_(is_hidden, 2 * _LOWEST)  # what is hidden stays below all else
        query, key, _ = self.kernel_inputs()
        queries = rows.stop - rows.start if mask.shape[1] > 1 else -1
        return _Tile(rows, bias.expand(query.shape[0], -1, queries, key.shape[2]), is_hidden.all(-1, keepdim=True))

    def whole_mask(self, rows: slice) -> Tensor:
        """The mask of these queries with causality folded in, and without what `expand` has repeated."""
        mask = None if self.mask is None else _four_dimensions(self.mask.detach())
        if mask is not None:
            for dim in (0, 1, 2):
                if mask.stride(dim) == 0 and mask.shape[dim] > 1:
                    mask = mask.narrow(dim, 0, 1)
            if mask.shape[2] > 1 and rows != slice(0, mask.shape[2]):
                mask = mask[:, :, rows]
            if not self.is_causal:
                return mask
        queries, keys = (torch.arange(x.shape[-2], device=x.device) for x in (self.query, self.key))
        is_earlier = _four_dimensions(keys <= queries[rows, None])
        if mask is None:
            return is_earlier
        return mask & is_earlier if mask.dtype == torch.bool else torch.where(is_earlier, mask, -torch.inf)


def _four_dimensions(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 4 else tensor[(None,) * (4 - tensor.dim())]
