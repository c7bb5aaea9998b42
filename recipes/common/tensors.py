"""Operations on tokens that neither change shape with the data nor make the host wait."""

import torch
from torch import Tensor
from torch.nn import functional as F

IGNORED = -100


def additive_mask(is_visible: Tensor, dtype: torch.dtype) -> Tensor:
    """Transformers reads a 2D mask on the host, to see if it can be skipped. A 4D one of floats it takes as it is."""
    if torch.is_autocast_enabled(kind := is_visible.device.type) and dtype == torch.float32:
        dtype = torch.get_autocast_dtype(kind)  # or each layer would keep a rounded copy
    hidden = max(torch.finfo(dtype).min, -1e9)
    return torch.zeros(is_visible.shape, dtype=dtype, device=is_visible.device).masked_fill_(~is_visible, hidden)


def token_losses(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's cross-entropy in float32, and whether it counts. Both `[batch, tokens]`."""
    with torch.autocast(logits.device.type, enabled=False):
        losses = F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), ignore_index=IGNORED, reduction="none")
    return losses.view_as(labels), labels != IGNORED
