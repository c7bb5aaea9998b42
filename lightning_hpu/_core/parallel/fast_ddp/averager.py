"""Decides which gradients are averaged together, and when."""

from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_hpu._core.parallel import replicas
from lightning_hpu._core.parallel.fast_ddp.flat import FlatGradients
from lightning_hpu._core.parallel.fast_ddp.unowned import UnownedGradients
from lightning_hpu._core.parameters import successor

_is_trained = attrgetter("requires_grad")


class GradientAverager:
    """Groups the trained parameters of some optimizers: by optimizer, type and device.

    Args:
        wire_dtype: The type in which gradients travel.
        overlap: Start slices during the backward pass.
        forward_order: Parameters in the order of their use. Slices hold them in reverse, until a backward pass has
            shown how their gradients arrive.
    """

    def __init__(self, wire_dtype: torch.dtype, *, overlap: bool, forward_order: Iterable[Tensor] = ()) -> None:
        self._wire_dtype, self._overlap = wire_dtype, overlap
        self._depth = {id(parameter): depth for depth, parameter in enumerate(forward_order)}
        self._local: set[int] = set()
        self._shared: list[Tensor] = []  # the model's parameters, frozen ones too
        self._groups: list[FlatGradients] = []
        self._owned: dict[Optimizer, list[FlatGradients]] = {}
        self._members: dict[int, Tensor] = {}
        self._in_backward: list[FlatGradients] = []
        self._unowned: UnownedGradients | None = None

    @classmethod
    def for_model(cls, model: nn.Module, wire_dtype: torch.dtype, *, overlap: bool, lazy: bool) -> "GradientAverager":
        # Ranks that use different parameters would start their slices between different collectives of the model's.
        has_collectives = any(isinstance(module, nn.SyncBatchNorm) for module in model.modules())
        # In lazy mode each collective would cut the backward graph.
        averager = cls(wire_dtype, overlap=overlap and not (has_collectives or lazy), forward_order=model.parameters())
        averager._local = replicas.local_parameters(model)
        averager._shared = [parameter for parameter in model.parameters() if id(parameter) not in averager._local]
        return averager

    def before_backward(self, optimizers: Sequence[Optimizer], *, surely_last: bool = False) -> None:
        self._cover(optimizers)
        self._in_backward = [flat for flat in self._groups if any(map(_is_trained, flat.parameters))]
        for flat in self._in_backward:
            # Only the first starts early, since all ranks must keep one order.
            flat.begin_pass(starts_early=surely_last and flat is self._in_backward[0])

    def after_backward(self, *, surely_last: bool) -> None:
        """Average now if the optimizer step is known to come next, and otherwise as soon as a gradient is used."""
        for flat in self._in_backward:
            if surely_last:
                flat.average()
            else:
                flat.average_on_first_use()
        if self._unowned is None:
            # In lazy mode, an optimizer that was made before the move holds other objects than the model.
            held = set(map(successor, self._members.values()))
            left_out = (parameter for parameter in self._shared if parameter not in held)
            self._unowned = UnownedGradients(left_out, self._wire_dtype)
        self._unowned.average()

    def before_step(self, optimizer: Optimizer, optimizers: Sequence[Optimizer]) -> None:
        if optimizer not in self._owned:  # no backward pass went through `before_backward`
            self._cover(optimizers)
        for flat in self._owned.get(optimizer, ()):
            flat.average()
            flat.learn_order()

    def after_step(self, optimizer: Optimizer) -> None:
        """Have this rank join the next step's collective, even if it runs no backward pass until then."""
        for flat in self._owned.get(optimizer, ()):
            flat.is_averaged = False

    def release(self) -> None:
        self._release_groups()
        self._shared = []

    def _release_groups(self) -> None:
        for flat in self._groups:
            flat.release()
        self._groups, self._owned, self._members, self._in_backward = [], {}, {}, []
        self._unowned = None

    def _cover(self, optimizers: Sequence[Optimizer]) -> None:
        """Group the parameters anew when one joins. Frozen ones that never trained are left out."""
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    if id(parameter) not in self._members and self._is_averaged(parameter):
                        self._lay_out(optimizers)
                        return

    def _is_averaged(self, parameter: Tensor) -> bool:
        return parameter.requires_grad and id(successor(parameter)) not in self._local

    def _lay_out(self, optimizers: Sequence[Optimizer]) -> None:
        owners: dict[Tensor, list[Optimizer]] = {}
        for optimizer in optimizers:
            for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
                if self._is_averaged(parameter) or id(parameter) in self._members:
                    owners.setdefault(parameter, []).append(optimizer)
        groups: dict[Any, list[Tensor]] = {}
        for parameter, its_owners in owners.items():
            groups.setdefault((tuple(its_owners), parameter.dtype, parameter.device), []).append(parameter)
        self._release_groups()
        for (group_owners, *_), group in groups.items():
            group.sort(key=lambda parameter: -self._depth.get(id(parameter), -1))
            self._groups.append(FlatGradients(group, self._wire_dtype, overlap=self._overlap))
            for optimizer in group_owners:
                self._owned.setdefault(optimizer, []).append(self._groups[-1])
        self._members = {id(parameter): parameter for parameter in owners}
