"""Lets hooks see sharded gradients as whole ones."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from torch import Tensor
from typing_extensions import override

from .._lightning import Precision


class GradientHooks(Precision):
    """Runs the user's code that may read gradients within `gradient_access`, for an engine that shards them."""

    gradient_access: Any = nullcontext()
    is_manual = False  # then the whole of `training_step` is such code

    @contextmanager
    @override
    def train_step_context(self) -> Iterator[None]:
        with super().train_step_context(), self.gradient_access if self.is_manual else nullcontext():
            yield

    @override
    def post_backward(self, tensor: Tensor, module: Any) -> Tensor:
        with self._around_hooks():
            return super().post_backward(tensor, module)

    @override
    def _after_closure(self, model: Any, optimizer: Any) -> None:
        with self._around_hooks():
            super()._after_closure(model, optimizer)

    def _around_hooks(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.is_manual else self.gradient_access

    @override
    def teardown(self) -> None:
        self.gradient_access = nullcontext()
        super().teardown()
