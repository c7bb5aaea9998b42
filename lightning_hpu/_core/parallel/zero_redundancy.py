"""PyTorch's `ZeroRedundancyOptimizer`, which steps each rank's part of the parameters with an optimizer within it."""

import sys
from contextlib import AbstractContextManager
from typing import Any, cast

from lightning.fabric.utilities.exceptions import MisconfigurationException
from torch import Tensor
from torch.optim import Optimizer


def stepped(optimizer: Any) -> Optimizer:
    """Return the optimizer that changes the weights, which is the one to speed up. Any other kind does so itself."""
    package = sys.modules.get("torch.distributed.optim")  # its import is slow
    if package is None or not isinstance(optimizer, package.ZeroRedundancyOptimizer):
        return cast(Optimizer, optimizer)
    if optimizer.join_device.type != optimizer.param_groups[0]["params"][0].device.type:
        raise MisconfigurationException(
            "This `ZeroRedundancyOptimizer` was made while the model was on the CPU, and would communicate there. Make"
            " it after `fabric.setup_module`, or in `configure_optimizers`."
        )
    return cast(Optimizer, optimizer.optim)


def keep_scalar_moments_on_card(optimizer: Optimizer) -> AbstractContextManager[Any]:
    """Repair each loaded state. It takes every scalar for a count of steps, also the moments of a scalar parameter."""

    def repair(loaded: Any) -> None:
        for parameter, state in loaded.optim.state.items():
            moments = {name: value for name, value in state.items() if isinstance(value, Tensor) and name != "step"}
            if parameter.dim() == 0:
                state.update({name: value.to(parameter.device) for name, value in moments.items()})

    return optimizer.register_load_state_dict_post_hook(repair)
