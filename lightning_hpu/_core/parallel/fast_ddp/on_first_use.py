"""Averages gradients when something first uses them.

In manual optimisation nobody knows whether a backward pass is the last before the step. Waiting for the step
would clip each rank's gradient separately; not waiting would average once per micro-batch.
"""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, ClassVar

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from lightning_hpu._core import torch_internals


class LocalGradient(Tensor):
    """A gradient that is still this rank's own. Whatever uses its values has them averaged first."""

    average: ClassVar[Callable[[], Any]]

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
                for _ in range(2):  # a gradient that was kept past `zero_grad` changes hands in the first call
                    if isinstance(given, LocalGradient):
                        type(given).average()()
        with torch_internals.without_subclass_functions():
            return func(*args, **(kwargs or {}))


def average_on_first_use(gradients: Iterable[Tensor], average: Callable[[], None]) -> None:
    """Have `average` called once, before the values of any of these gradients are used."""
    guarded = WeakIdKeyDictionary(dict.fromkeys(gradients))

    def release_and_average() -> None:
        for gradient in list(guarded):
            gradient.__class__ = Tensor
        pending.pop()()

    pending = [average]
    kind = type("LocalGradient", (LocalGradient,), {"average": staticmethod(lambda: release_and_average)})
    for gradient in guarded:
        gradient.__class__ = kind


def average_now(parameters: Iterable[Tensor]) -> None:
    """Average those of their gradients that wait for their first use. Some may then be None."""
    for parameter in parameters:
        if isinstance(parameter.grad, LocalGradient):
            type(parameter.grad).average()()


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
