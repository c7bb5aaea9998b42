"""Forwards the Trainer's hooks of a step to the strategy's parallelism, on any device."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_hpu._core import connector
from lightning_hpu._core.parallel.base import Parallelism
from lightning_hpu._core.runtime import Runtime
from lightning_hpu.config import GaudiConfig

from .._lightning import Strategy


class StepHooks(Strategy):
    """Goes before one of Lightning's strategies in the list of bases."""

    parallelism: Parallelism
    _are_buffers_due = False

    @cached_property
    def runtime(self) -> Runtime:
        """No switches. A strategy that drives a card sets its own."""
        return Runtime(GaudiConfig())

    @classmethod
    @override
    def register_strategies(cls, strategy_registry: Any) -> None:
        connector.register(strategy_registry, cls)

    @override
    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self.parallelism.between_steps()
        self.runtime.mark_step()  # keeps what logging and callbacks left behind out of the model's graph

    @override
    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Tensor:
        # As Lightning's, but gradients are averaged before the `on_after_backward` hooks, which may clip them.
        model, precision = self.lightning_module, self.precision_plugin
        assert model is not None
        self.parallelism.optimizers = self.optimizers  # a script may replace them at any time
        self.pre_backward(closure_loss)
        closure_loss = precision.pre_backward(closure_loss, model)
        self.parallelism.backward(
            closure_loss,
            lambda loss: precision.backward(loss, model, optimizer, *args, **kwargs),
            averages_at_once=model.automatic_optimization,
        )
        closure_loss = precision.post_backward(closure_loss, model)
        self.post_backward(closure_loss)
        return closure_loss

    @override
    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        stock, self.parallelism.optimizers = super().optimizer_step, self.optimizers
        return self.parallelism.step(optimizer, closure, lambda closure: stock(optimizer, closure, model, **kwargs))

    def share_buffers(self) -> None:
        """Give every rank the buffers of rank 0, before validation and after training."""
        self.parallelism.share_buffers()

    def share_buffers_if_due(self) -> None:
        """Share the buffers once for each validation within `fit`, after the hooks that may swap averaged ones in."""
        if self._are_buffers_due:
            self._are_buffers_due = False
            self.share_buffers()

    @override
    def on_validation_start(self) -> None:
        assert self.lightning_module is not None
        self._are_buffers_due = self.lightning_module.trainer.state.fn == "fit"

    @override
    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        self.share_buffers_if_due()
        return super().validation_step(*args, **kwargs)

    @override
    def on_train_end(self) -> None:
        self.share_buffers()

    def explain(self, error: Exception) -> str | None:
        """Give the cause and the remedy, if this is a library's error that follows from the choice of strategy."""
        return self.parallelism.explain(error)
