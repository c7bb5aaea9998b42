"""Whole weights, however a strategy has spread them."""

from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_hpu.utilities import gather_state_dict


def full_state_dict(trainer: Trainer, module: nn.Module) -> dict[str, Tensor]:
    """Call it on every rank. Rank 0 gets the weights on the CPU, with their ties; the others get nothing."""
    state = gather_state_dict(module)
    return state if trainer.is_global_zero else {}


def local_shard(parameter: Tensor) -> Tensor:
    """What this rank holds of a parameter, under FSDP, ZeRO 3 or neither."""
    return parameter.to_local() if isinstance(parameter, DTensor) else getattr(parameter, "ds_tensor", parameter)
