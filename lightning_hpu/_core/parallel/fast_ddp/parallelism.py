"""When fast DDP averages, under either adapter."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_hpu._core import bridge
from lightning_hpu._core.parallel import replicas
from lightning_hpu._core.parallel.base import Backward
from lightning_hpu._core.parallel.fast_ddp.averager import GradientAverager
from lightning_hpu._core.parallel.ranks import SharingBuffers
from lightning_hpu._core.parallel.wrapper import Wrapper
from lightning_hpu._core.runtime import Runtime


class FastDDP(SharingBuffers):
    """Averages gradients in flat slices, once for an optimizer's step.

    Args:
        by_model: Group the gradients by model, and not by optimizer. Under Fabric, optimizers come later or never.
    """

    name = "fast DDP"

    def __init__(
        self, runtime: Runtime, wire_dtype: torch.dtype, *, broadcast_buffers: bool, overlap: bool, by_model: bool
    ) -> None:
        if wire_dtype not in (torch.float32, torch.bfloat16):
            raise ValueError(f"`wire_dtype` is torch.float32 or torch.bfloat16, but got {wire_dtype!r}.")
        super().__init__(runtime)
        self.wire_dtype, self.broadcast_buffers, self.overlap = wire_dtype, broadcast_buffers, overlap
        self._by_model = self.averages_strays = by_model

    @override
    def _wrap(self, module: nn.Module) -> Wrapper:
        replicas.broadcast(module, parameters=True)
        is_lazy = any(parameter.device.type == "hpu" for parameter in module.parameters()) and bridge.is_lazy()
        averager = GradientAverager.for_model(module, self.wire_dtype, overlap=self.overlap, lazy=is_lazy)
        return (_ByModel if self._by_model else _ByOptimizer)(module, averager, self.broadcast_buffers)

    @override
    def _retire(self, wrapper: Any) -> None:
        super()._retire(wrapper)
        wrapper.averager.release()

    @property
    def _has_one_model(self) -> bool:
        """Of several, as in a GAN, only some will step. So each is averaged when its gradients are first used."""
        return len(self._wrappers) == 1

    @override
    def _backward(self, loss: Tensor, run: Backward, averages_at_once: bool) -> None:
        wrappers, optimizers, at_once = self.wrappers, self.optimizers, averages_at_once and self._has_one_model
        for wrapper in wrappers:
            wrapper.averager.before_backward(wrapper.holders(optimizers), surely_last=at_once and wrapper.syncs)
        run(loss)
        for wrapper in wrappers:
            wrapper.after_backward(at_once)

    @override
    def _after_bare_backward(self, wrapper: Any) -> None:
        wrapper.averager.before_backward(wrapper.holders(self.optimizers))  # it takes in the gradients that are there
        wrapper.after_backward(self._has_one_model)
        super()._after_bare_backward(wrapper)

    @override
    def average(self, optimizer: Optimizer) -> None:
        for wrapper in self.wrappers:
            wrapper.average(optimizer, self.optimizers)
        super().average(optimizer)

    @override
    def _after_step(self, optimizer: Optimizer) -> None:
        for wrapper in self.wrappers:
            wrapper.after_step(optimizer)
        super()._after_step(optimizer)

    @override
    def release(self) -> None:
        for wrapper in self.wrappers:
            wrapper.averager.release()
        super().release()


class _ByOptimizer(Wrapper):
    """A model whose gradients are averaged for each optimizer apart."""

    def __init__(self, module: nn.Module, averager: GradientAverager, shares_buffers: bool) -> None:
        super().__init__(module, shares_buffers=shares_buffers)
        self.averager = averager

    def holders(self, optimizers: list[Optimizer]) -> list[Any]:
        """Return the objects whose `param_groups` are each averaged together."""
        return optimizers

    def after_backward(self, at_once: bool) -> None:
        if self.syncs:
            self.averager.after_backward(surely_last=at_once)

    def average(self, optimizer: Optimizer, optimizers: list[Optimizer]) -> None:
        self.averager.before_step(optimizer, optimizers)

    def after_step(self, optimizer: Optimizer) -> None:
        self.averager.after_step(optimizer)


class _ByModel(_ByOptimizer):
    """A model whose gradients are averaged once for all of its optimizers."""

    def __init__(self, module: nn.Module, averager: GradientAverager, shares_buffers: bool) -> None:
        super().__init__(module, averager, shares_buffers)
        self._weights: Any = _Weights(module)
        self._have_stepped: set[int] = set()  # the ids of the optimizers, since the last backward pass

    @override
    def holders(self, optimizers: list[Optimizer]) -> list[Any]:
        return [self._weights]

    @override
    def after_backward(self, at_once: bool) -> None:
        self._have_stepped.clear()
        super().after_backward(at_once)

    @override
    def average(self, optimizer: Optimizer, optimizers: list[Optimizer]) -> None:
        if id(optimizer) in self._have_stepped:  # this rank has left out a backward pass that others may have run
            self._have_stepped.clear()
            super().after_step(self._weights)
        if self.is_trained_by(optimizer):
            super().average(self._weights, [self._weights])

    @override
    def after_step(self, optimizer: Optimizer) -> None:
        if self.is_trained_by(optimizer):
            self._have_stepped.add(id(optimizer))


class _Weights:
    """All of a model's parameters, laid out as an optimizer has them."""

    def __init__(self, module: nn.Module) -> None:
        self.param_groups = [{"params": list(module.parameters())}]
