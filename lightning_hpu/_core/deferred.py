"""Puts work on gradients off until something uses their values.

Meanwhile the gradients have a class of their own, through which every torch function passes.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any, ClassVar

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import TensorWeakRef

from lightning_hpu._core import torch_internals


class Waiting(Tensor):
    """A gradient on which work is still to be done."""

    deferred: "Deferred"

    # The functions that need not wait for it.
    BLIND: ClassVar[set[Any]] = {
        Tensor.detach_,
        Tensor.requires_grad_,
        *(getattr(Tensor, name).__get__ for name in ("grad_fn", "device", "dtype", "shape", "is_sparse")),
    }

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for given in torch_internals.tree_leaves((args, kwargs)):
            if isinstance(given, Waiting) and func not in given.BLIND:
                given.deferred.finish(given)
        with torch_internals.without_subclass_functions():
            return func(*args, **(kwargs or {}))


class Local(Waiting):
    """A gradient that is still this rank's own. Zeroing it needs no average."""

    BLIND: ClassVar[set[Any]] = Waiting.BLIND | {Tensor.zero_, torch_internals.foreach_zero_}


class Unclipped(Waiting):
    """A gradient that nothing has used since the backward pass, and that clipping therefore leaves to the step."""


class Deferred:
    """Work that some gradients wait for. It does not keep them alive."""

    def __init__(self, gradients: Sequence[Tensor | None], kind: type[Waiting]) -> None:
        self._references = [None if gradient is None else TensorWeakRef(gradient) for gradient in gradients]
        for gradient in gradients:
            if gradient is not None:
                gradient.__class__ = kind
                vars(gradient)["deferred"] = self

    def finish(self, used: Tensor) -> None:
        """Do the work on at least this gradient, after `release`."""
        raise NotImplementedError

    def release(self, is_chosen: Callable[[int, Tensor], bool] = lambda *_: True) -> list[Tensor | None]:
        """Make the chosen gradients ordinary tensors again, and return each at its place. Other places hold None."""
        released: list[Tensor | None] = [None] * len(self._references)
        for index, reference in enumerate(self._references):
            gradient = reference and reference()
            if isinstance(gradient, Waiting) and gradient.deferred is self and is_chosen(index, gradient):
                del gradient.deferred
                gradient.__class__ = Tensor  # type: ignore[assignment]
                released[index] = gradient
        return released


def finish(parameters: Iterable[Tensor], kind: type[Waiting] = Waiting) -> None:
    """Do the work that their gradients of this kind wait for. After averaging, some may be None."""
    for parameter in parameters:
        if isinstance(gradient := parameter.grad, kind):
            gradient.deferred.finish(gradient)


@cache
def average_before_bare_steps() -> None:
    """Install a hook that averages before each step.

    An optimizer that is stepped past the strategy asks which gradients are None before it uses any.
    """

    def average(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if any(map(callable, (*args, *kwargs.values()))):  # the closure has yet to make the gradients
            return
        for group in optimizer.param_groups:
            finish(group["params"], Local)

    register_optimizer_step_pre_hook(average)
