"""Tells DeepSpeed what has changed in the model, since it steps a copy of the weights that it takes once."""

from typing import Any

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException

from lightning_hpu._core import torch_internals
from lightning_hpu._core.parallel import shards
from lightning_hpu._core.parallel.zero import _internals


class Edits:
    """Carries edits of the model's weights over to the optimizer's copy."""

    def __init__(self, engine: Any) -> None:
        self._partitions = _internals.partitions(engine)
        self._parameters = dict(engine.module.named_parameters())
        self._frozen = {name for name, parameter in self._parameters.items() if not parameter.requires_grad}
        # Stages 1 and 2 have made the parameters views of a flat buffer.
        is_flat = engine.zero_optimization_stage() in (1, 2)
        self._views = [(p, p.data) for p in _internals.stepped_parameters(engine) if is_flat]

    def before_step(self) -> None:
        self._refuse_unfrozen()
        self.take()

    @torch.no_grad()
    def take(self) -> None:
        for parameter, view in self._views:
            if not torch_internals.share_memory(parameter, view):  # after `parameter.data = ...`
                view.copy_(parameter)
        for partition in self._partitions:
            if partition.master is not partition.weights:
                shards.take_changes(partition.master.data, partition.weights.data)

    def release(self) -> None:
        """Take the last edits and let go of the parameters, before the model leaves the card."""
        self.take()
        for parameter, _ in self._views:
            _internals.forget_engine(parameter)
        self._views = []

    def _refuse_unfrozen(self) -> None:
        for name, parameter in self._parameters.items():
            if parameter.requires_grad and name in self._frozen:
                raise MisconfigurationException(
                    f"`{name}` was frozen when `fit` began and now has `requires_grad`, but ZeRO partitions the trained"
                    " parameters only once. Freeze it no earlier than `on_train_start`, unfreeze it between two `fit`"
                    ' calls, or use `strategy="hpu_fsdp"` or `"hpu_fast_ddp"`.'
                )
