"""Gradient averaging over one flat buffer. It knows no device and no Trainer."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer


class FlatGradients:
    """The gradients of some parameters as views of one buffer, which autograd adds into and one collective averages.

    After the gradients the buffer has one flag per parameter, set by the ranks that used it. So a parameter that no
    rank used ends with no gradient, as in plain PyTorch, and optimizers leave it alone.
    """

    def __init__(self, parameters: Sequence[Tensor], wire_dtype: torch.dtype) -> None:
        self.parameters = parameters
        self.is_averaged = False
        self._buffer = parameters[0].new_zeros(sum(p.numel() for p in parameters) + len(parameters))
        *pieces, self._flags = self._buffer.detach().split([*(p.numel() for p in parameters), len(parameters)])
        self._views = [_shaped_like(p, piece) for p, piece in zip(parameters, pieces, strict=True)]
        # Views given out as zeros, with their version then. One whose version has moved on was used.
        self._blank: dict[int, int] = {}
        keep_type = wire_dtype == torch.float32 or self._buffer.is_complex()
        self._wire_dtype = torch.promote_types(self._buffer.dtype, torch.float32) if keep_type else wire_dtype
        self._guarded_type = type("LocalGradient", (_LocalGradient,), {"average": weakref.WeakMethod(self.average)})
        self._is_guarded = False

    @torch.no_grad()
    def attach(self) -> None:
        """Make every gradient its view again, whatever `zero_grad` or the user did to it."""
        self._guard(False)
        self.is_averaged = False
        missing = []
        for index, (parameter, view) in enumerate(zip(self.parameters, self._views, strict=True)):
            grad = parameter.grad
            if grad is view:
                continue
            if grad is None:
                missing.append(index)
            else:
                view.copy_(grad.to_dense())
            parameter.grad = view
        if len(missing) == len(self._views):
            self._buffer.zero_()
        elif missing:
            torch._foreach_zero_([self._views[index] for index in missing])
        self._blank.update((index, self._views[index]._version) for index in missing)

    @torch.no_grad()
    def average(self) -> None:
        if self.is_averaged:
            return
        self.attach()
        unused_here = self._unused()
        self._flags.fill_(1)
        if unused_here:
            flags = torch.ones(len(self._views)).index_fill_(0, torch.tensor(unused_here), 0)
            self._flags.copy_(flags, non_blocking=True)

        wire = self._buffer.to(self._wire_dtype).div_(dist.get_world_size())
        dist.all_reduce(wire)
        if wire is not self._buffer:
            self._buffer.copy_(wire)

        # Reading the flags makes the host wait, so only a rank that lacks a gradient reads them.
        in_doubt = any(self.parameters[index].requires_grad for index in unused_here)
        used_elsewhere = self._flags.tolist() if in_doubt else None
        for index in unused_here:
            if not (used_elsewhere and used_elsewhere[index]):
                self.parameters[index].grad = None
        self._blank.clear()
        self.is_averaged = True

    def average_on_first_use(self) -> None:
        self._guard(not self.is_averaged)

    def release(self) -> None:
        """Leave the parameters with ordinary gradients."""
        self._guard(False)
        for index in self._unused():
            if self.parameters[index].grad is self._views[index]:
                self.parameters[index].grad = None

    def _unused(self) -> list[int]:
        return [index for index, version in self._blank.items() if self._views[index]._version == version]

    def _guard(self, guarded: bool) -> None:
        if guarded != self._is_guarded:
            self._is_guarded = guarded
            for view in self._views:
                view.__class__ = self._guarded_type if guarded else Tensor


class _LocalGradient(Tensor):
    """A gradient that is still this rank's own. Whatever uses its values has them averaged first.

    In manual optimisation nobody knows whether a backward pass is the last before the step. Waiting for the step
    would clip each rank's gradient separately; not waiting would average once per micro-batch.
    """

    average: ClassVar[Callable[[], Any]]

    # What `zero_grad` does, and questions that are not about values.
    _BLIND: ClassVar[set[Any]] = {
        Tensor.zero_,
        Tensor.detach_,
        Tensor.requires_grad_,
        torch._foreach_zero_,
        *(getattr(Tensor, name).__get__ for name in ("grad_fn", "device", "dtype", "shape", "is_sparse")),
    }

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in cls._BLIND:
            for kind in types:
                if issubclass(kind, _LocalGradient):
                    kind.average()()
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


def _shaped_like(parameter: Tensor, piece: Tensor) -> Tensor:
    strides = torch.empty_like(parameter, device="meta").stride()  # keeps channels-last
    # `.data` gives each view a version counter of its own.
    return piece.as_strided(parameter.shape, strides).data


class GradientAverager:
    """Keeps the trained parameters of some optimizers in flat buffers: one per optimizer, type and device."""

    def __init__(self, wire_dtype: torch.dtype) -> None:
        self._wire_dtype = wire_dtype
        self._buffers: list[tuple[tuple[Optimizer, ...], FlatGradients]] = []
        self._members: dict[int, Tensor] = {}

    def before_backward(self, optimizers: Sequence[Optimizer]) -> None:
        self._cover(optimizers)
        for flat in self._trainable():
            flat.attach()

    def after_backward(self, *, surely_last: bool) -> None:
        """Average now if the optimizer step is known to come next, and otherwise as soon as a gradient is used."""
        for flat in self._trainable():
            flat.average() if surely_last else flat.average_on_first_use()

    def before_step(self, optimizer: Optimizer, optimizers: Sequence[Optimizer]) -> None:
        if not self._owned_by(optimizer):  # no backward pass went through `before_backward`
            self._cover(optimizers)
        for flat in self._owned_by(optimizer):
            flat.average()

    def after_step(self, optimizer: Optimizer) -> None:
        """Every rank joins the next step's collective, also one that runs no backward pass until then."""
        for flat in self._owned_by(optimizer):
            flat.is_averaged = False

    def release(self) -> None:
        for _, flat in self._buffers:
            flat.release()
        self._buffers, self._members = [], {}

    def _owned_by(self, optimizer: Optimizer) -> list[FlatGradients]:
        return [flat for owners, flat in self._buffers if optimizer in owners]

    def _trainable(self) -> list[FlatGradients]:
        return [flat for _, flat in self._buffers if any(p.requires_grad for p in flat.parameters)]

    def _cover(self, optimizers: Sequence[Optimizer]) -> None:
        """Lay the buffers out anew when a parameter joins. Frozen parameters that never trained take no room."""
        members = self._members
        if all(id(p) in members or not p.requires_grad for o in optimizers for p in _parameters(o)):
            return
        owners: dict[Tensor, list[Optimizer]] = {}
        for optimizer in optimizers:
            for parameter in _parameters(optimizer):
                if parameter.requires_grad or id(parameter) in members:
                    owners.setdefault(parameter, []).append(optimizer)
        groups: dict[Any, list[Tensor]] = {}
        for parameter, its_owners in owners.items():
            groups.setdefault((tuple(its_owners), parameter.dtype, parameter.device), []).append(parameter)
        self.release()
        self._buffers = [(key[0], FlatGradients(group, self._wire_dtype)) for key, group in groups.items()]
        self._members = {id(parameter): parameter for parameter in owners}


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
