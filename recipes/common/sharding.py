"""Whole weights, however a strategy has spread them."""

from lightning.pytorch import Trainer
from torch import Tensor, nn

from lightning_hpu.checkpoint import map_tensors
from lightning_hpu.strategies.shards import gather_on_rank_zero


def full_state_dict(trainer: Trainer, module: nn.Module) -> dict[str, Tensor]:
    """Call it on every rank. Rank 0 gets the weights on the CPU, with their ties; the others get nothing."""
    state = gather_on_rank_zero(module.state_dict(keep_vars=True))
    return dict(map_tensors(state, lambda tensor: tensor.detach().cpu())) if trainer.is_global_zero else {}
