"""The gradients of trainable parameters that none of the known optimizers holds."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from lightning_hpu._core.parallel.fast_ddp.flat import FlatGradients


class UnownedGradients:
    """Averages them after each backward pass, as DDP does, since a module may update them at any time.

    They are left out until one has a gradient, since a large teacher that was left unfrozen never gets any.
    """

    def __init__(self, parameters: Iterable[Tensor], wire_dtype: torch.dtype) -> None:
        self._waiting, self._wire_dtype = list(parameters), wire_dtype
        self._groups: list[FlatGradients] = []

    def average(self) -> None:
        if any(parameter.requires_grad and parameter.grad is not None for parameter in self._waiting):
            self._lay_out()
        for flat in self._groups:
            flat.begin_pass()
            flat.average()

    def _lay_out(self) -> None:
        """Take in those that are trained by now. The others may be unfrozen later."""
        groups: dict[Any, list[Tensor]] = {}
        for parameter in self._waiting:
            if parameter.requires_grad:
                groups.setdefault((parameter.dtype, parameter.device), []).append(parameter)
        self._waiting = [parameter for parameter in self._waiting if not parameter.requires_grad]
        self._groups += [FlatGradients(group, self._wire_dtype, overlap=False) for group in groups.values()]
