from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_hpu._core.torch_internals import tree_map


class StaticBatch(NamedTuple):
    """A batch that is always full. Real rows come first; filler rows repeat a real one and have weight zero."""

    data: Any
    """What the collate function made of the samples."""
    positions: Tensor
    """Each row's position in the data set; -1 for filler."""
    size: int
    """The number of real rows."""
    step_units: Tensor
    """The real samples, or their units, in this optimizer step over all ranks and micro-batches."""
    step_parts: int
    """Ranks times micro-batches: what Lightning and DDP together divide a loss by."""

    @property
    def is_real(self) -> Tensor:
        return self.positions >= 0

    @property
    def weight(self) -> Tensor:
        """1 for a real row, 0 for filler."""
        return self.is_real.float()

    def sum(self, values: Tensor) -> Tensor:
        """Add up per-row values, of shape `[batch, ...]`, without the filler."""
        rows = values.float().reshape(len(values), -1).sum(1)
        return torch.where(self.is_real, rows, 0).sum()

    def loss(self, losses: Tensor) -> Tensor:
        """What `training_step` returns so that the step's gradient is that of the mean over its real units."""
        # No multiplication and no `mean`: the vendor's autocast policy would round both to 16 bits.
        return self.sum(losses) / (self.step_units.clamp(min=1) / self.step_parts)

    def without_filler(self, outputs: Any) -> Any:
        """Cut the filler off a list with an item per row, or off each tensor in `outputs`, which move to the CPU."""
        if isinstance(outputs, list) and len(outputs) == len(self.positions):
            return outputs[: self.size]

        def cut(leaf: Any) -> Any:
            # On the host, because a slice of a new size is a new graph on the card.
            return leaf.cpu()[: self.size] if isinstance(leaf, Tensor) and leaf.dim() else leaf

        return tree_map(cut, outputs)
