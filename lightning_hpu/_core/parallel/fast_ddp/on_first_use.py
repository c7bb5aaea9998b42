"""Averages gradients when something first uses them.

In manual optimisation nobody knows whether a backward pass is the last before the step. Waiting for the step
would clip each rank's gradient separately; not waiting would average once per micro-batch.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any, ClassVar

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import TensorWeakRef

from lightning_hpu._core import torch_internals


class LocalGradient(Tensor):
    """A gradient that is still this rank's own. Whatever uses its values has them averaged first."""

    waiting: "Waiting"

    # What `zero_grad` does, and questions that are not about values.
    _BLIND: ClassVar[set[Any]] = {
        Tensor.zero_,
        Tensor.detach_,
        Tensor.requires_grad_,
        torch_internals.foreach_zero_,
        *(getattr(Tensor, name).__get__ for name in ("grad_fn", "device", "dtype", "shape", "is_sparse")),
    }

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in cls._BLIND:
            for given in torch_internals.tree_leaves((args, kwargs)):
                if isinstance(given, LocalGradient):
                    given.waiting.average(given)
        with torch_internals.without_subclass_functions():
            return func(*args, **(kwargs or {}))


class Waiting:
    """The gradients of one backward pass, until they are averaged. It does not keep them alive."""

    def __init__(self, gradients: Sequence[Tensor | None]) -> None:
        self._references = [None if gradient is None else TensorWeakRef(gradient) for gradient in gradients]
        for gradient in gradients:
            if gradient is not None:
                gradient.__class__ = LocalGradient
                vars(gradient)["waiting"] = self

    def average(self, used: Tensor) -> None:
        """Release and average at least this gradient."""
        raise NotImplementedError

    def release(self, is_chosen: Callable[[int, Tensor], bool]) -> list[Tensor | None]:
        """Make the chosen gradients ordinary tensors again, and return each at its place. Other places hold None."""
        released: list[Tensor | None] = [None] * len(self._references)
        for index, reference in enumerate(self._references):
            gradient = reference() if reference else None
            if isinstance(gradient, LocalGradient) and gradient.waiting is self and is_chosen(index, gradient):
                del gradient.waiting
                gradient.__class__ = Tensor  # type: ignore[assignment]
                released[index] = gradient
        return released


def average_now(parameters: Iterable[Tensor]) -> None:
    """Average those of their gradients that wait for their first use. Some may then be None."""
    for parameter in parameters:
        if isinstance(gradient := parameter.grad, LocalGradient):
            gradient.waiting.average(gradient)


@cache
def average_before_bare_steps() -> None:
    """Install a hook that averages before each step.

    An optimizer that is stepped past the strategy asks which gradients are None before it uses any.
    """

    def average(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if any(map(callable, (*args, *kwargs.values()))):  # the closure has yet to make the gradients
            return
        for group in optimizer.param_groups:
            average_now(group["params"])

    register_optimizer_step_pre_hook(average)
