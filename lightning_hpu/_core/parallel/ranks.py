"""What all kinds of parallelism over several ranks have in common."""

import weakref
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric.utilities.exceptions import MisconfigurationException
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer
from typing_extensions import override

from lightning_hpu._core.cards import CARD
from lightning_hpu._core.distributed import collectives
from lightning_hpu._core.parallel import replicas
from lightning_hpu._core.parallel.base import Backward, Closure, Parallelism
from lightning_hpu._core.parallel.refusals import LOCAL_PARAMETERS
from lightning_hpu._core.parallel.shards import is_sharded
from lightning_hpu._core.parallel.wrapper import Wrapper
from lightning_hpu._core.parameters import of_optimizers
from lightning_hpu._core.runtime import Runtime


class SeveralRanks(Parallelism):
    """Knows the models that it has wrapped, and has the ranks agree on the loss of a line search.

    It also averages the strays: parameters that an optimizer holds and no model has, such as those of a loss.
    """

    averages_strays = True  # False where the kind itself averages all that the optimizers hold

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self._wrappers: list[weakref.ref[Any]] = []
        self._in_models: set[int] = set()  # the ids of the wrapped parameters
        self._strays: set[int] = set()  # the ids of those that have been met, and so shared
        self._are_strays_averaged = False

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_wrappers": []}

    @property
    @override
    def traits(self) -> list[str]:
        return ["several ranks"]

    @property
    def wrappers(self) -> list[Any]:
        """Those that `wrap` has returned and that are still in use."""
        return [wrapper for reference in self._wrappers if (wrapper := reference()) is not None]

    @override
    def wrap(self, module: nn.Module) -> nn.Module:
        local = replicas.local_parameters(module) if LOCAL_PARAMETERS in self.refused else set()
        if dist.get_world_size() > 1 and any(p.requires_grad and id(p) in local for p in module.parameters()):
            raise MisconfigurationException(
                f"`_ddp_params_and_buffers_to_ignore` lists {LOCAL_PARAMETERS}. That does not work under {self.name}:"
                f" {self.refused[LOCAL_PARAMETERS]}."
            )
        wrapper = self._wrap(module)
        self._wrappers.append(weakref.ref(wrapper))
        self._in_models.update(map(id, module.parameters()))
        return wrapper

    def _wrap(self, module: nn.Module) -> nn.Module:
        raise NotImplementedError

    @override
    def backward(self, loss: Tensor, run: Backward, *, averages_at_once: bool) -> None:
        super().backward(loss, run, averages_at_once=averages_at_once)
        self._after_any_backward()

    def _after_any_backward(self) -> None:
        self._are_strays_averaged = False
        if all(wrapper.syncs for wrapper in self.wrappers):
            self._average_strays()

    @override
    def average(self, optimizer: Optimizer) -> None:
        self._average_strays()

    def _average_strays(self) -> None:
        if self._are_strays_averaged or not self.averages_strays:
            return
        self._are_strays_averaged = True
        for parameter in of_optimizers(self.optimizers):
            if id(parameter) in self._in_models or parameter.grad is None or is_sharded(parameter):
                continue
            if id(parameter) not in self._strays:
                self._strays.add(id(parameter))
                dist.broadcast(values := parameter.data.to(CARD), 0)
                parameter.data.copy_(values)
            collectives.all_reduce(parameter.grad.detach(), CARD, None, "mean")

    @override
    def _after_step(self, optimizer: Optimizer) -> None:
        self._are_strays_averaged = False

    @override
    def _evaluate(self, optimizer: Optimizer, closure: Closure) -> Any:
        loss = super()._evaluate(optimizer, closure)
        if loss is None or not isinstance(optimizer, LBFGS):
            return loss
        # L-BFGS branches on the loss, and the ranks must take the same branch.
        device = next(of_optimizers([optimizer])).device
        return collectives.all_reduce(torch.as_tensor(loss).detach().clone(), device, None, "mean")

    @override
    def share_buffers(self) -> None:
        for wrapper in self.wrappers:
            wrapper.share_buffers()

    @override
    def release(self) -> None:
        self._wrappers, self._in_models, self._strays = [], set(), set()
        super().release()


class SharingBuffers(SeveralRanks):
    """Makes buffers follow rank 0, for every kind but DDP, which does so itself.

    DDP shares them in the next forward pass, and so hangs when one rank evaluates alone. Here they are shared after
    the optimizer's step, or after the backward pass if no optimizer has been set up.
    """

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self._stepped: set[int] = set()  # the ids of the wrappers whose buffers are due

    @override
    def wrap(self, module: nn.Module) -> nn.Module:
        wrapper: Any = super().wrap(module)
        wrapper.on_backward = self._after_bare_backward
        return wrapper

    @override
    def _wrap(self, module: nn.Module) -> Wrapper:
        return Wrapper(module)

    @override
    def backward(self, loss: Tensor, run: Backward, *, averages_at_once: bool) -> None:
        wrappers = self.wrappers
        for wrapper in wrappers:
            wrapper.is_in_known_backward = True
        try:
            super().backward(loss, run, averages_at_once=averages_at_once)
        finally:
            for wrapper in wrappers:
                wrapper.is_in_known_backward = False
        for wrapper in wrappers:
            self._share_if_no_step_will(wrapper)

    def _after_bare_backward(self, wrapper: Any) -> None:
        self._after_any_backward()
        self._share_if_no_step_will(wrapper)

    def _share_if_no_step_will(self, wrapper: Wrapper) -> None:
        if wrapper.syncs and not self.optimizers:
            wrapper.share_buffers()

    @override
    def _after_step(self, optimizer: Optimizer) -> None:
        super()._after_step(optimizer)
        wrappers = self.wrappers
        for wrapper in wrappers:
            if len(wrappers) == 1 or wrapper.is_trained_by(optimizer) or not wrapper.is_trained_by(*self.optimizers):
                self._stepped.add(id(wrapper))

    @override
    def between_steps(self) -> None:
        stepped, self._stepped = self._stepped, set()
        for wrapper in self.wrappers:
            if id(wrapper) in stepped:
                wrapper.share_buffers()
