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

    Under Fabric, a model or an optimizer that the script has dropped stays known until Python collects it, which each
    rank does at another time. So no collective may depend on whether one is still known.
    """

    averages_strays = True  # False where the kind itself averages all that the optimizers hold

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self._forget_models()

    def _forget_models(self) -> None:
        self._wrappers: list[weakref.ref[Any]] = []  # one for each model that was ever set up
        self._places: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()  # in that list
        self._in_models: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()  # by their ids
        self._strays: dict[Tensor, bool] = {}  # and whether each has taken the values of rank 0
        self._are_strays_averaged = False

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), **dict.fromkeys(("_wrappers", "_places", "_in_models", "_strays"))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._forget_models()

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
        place = self._places.setdefault(module, len(self._wrappers))
        for earlier in self.wrappers:
            if earlier.module is module:  # it is set up again, as after a change of its type
                self._retire(earlier)
        wrapper = self._wrap(module)
        self._wrappers[place : place + 1] = [weakref.ref(wrapper)]
        self._in_models.update({id(parameter): parameter for parameter in module.parameters()})
        return wrapper

    def _retire(self, wrapper: Any) -> None:
        """Stop a wrapper from averaging, since another takes its place."""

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
            if id(parameter) not in self._in_models and not is_sharded(parameter):
                self._strays.setdefault(parameter, False)
        for parameter, is_shared in self._strays.items():
            if id(parameter) in self._in_models or parameter.grad is None:
                continue
            if not is_shared:
                self._strays[parameter] = True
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
        self._forget_models()
        super().release()


class SharingBuffers(SeveralRanks):
    """Makes buffers follow rank 0, for every kind but DDP, which does so itself.

    DDP shares them in the next forward pass, and so hangs when one rank evaluates alone. Here they are shared after
    the optimizer's step, or after the backward pass if the model's optimizer has not been set up.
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
    def _retire(self, wrapper: Any) -> None:
        wrapper.on_backward = None

    @override
    def _wrap(self, module: nn.Module) -> Wrapper:
        return Wrapper(module)

    @override
    def backward(self, loss: Tensor, run: Backward, *, averages_at_once: bool) -> None:
        wrappers = self.wrappers
        for wrapper in wrappers:
            wrapper.is_in_known_backward, wrapper.was_reached = True, len(self._wrappers) == 1
        try:
            super().backward(loss, run, averages_at_once=averages_at_once)
        finally:
            for wrapper in wrappers:
                wrapper.is_in_known_backward = False
        for wrapper in wrappers:
            if wrapper.was_reached:
                self._share_if_no_step_will(wrapper)

    def _after_bare_backward(self, wrapper: Any) -> None:
        self._after_any_backward()
        self._share_if_no_step_will(wrapper)

    def _share_if_no_step_will(self, wrapper: Wrapper) -> None:
        wrapper.has_optimizer = wrapper.has_optimizer or self._is_stepped(wrapper, *self.optimizers)
        if wrapper.syncs and not wrapper.has_optimizer:
            wrapper.share_known_buffers()

    @override
    def _after_step(self, optimizer: Optimizer) -> None:
        super()._after_step(optimizer)
        self._stepped.update(id(wrapper) for wrapper in self.wrappers if self._is_stepped(wrapper, optimizer))

    def _is_stepped(self, wrapper: Wrapper, *optimizers: Optimizer) -> bool:
        """Say whether a step of these optimizers shares the model's buffers. ZeRO's holds none of its parameters."""
        return bool(optimizers) and (len(self._wrappers) == 1 or wrapper.is_trained_by(*optimizers))

    @override
    def between_steps(self) -> None:
        stepped, self._stepped = self._stepped, set()
        for wrapper in self.wrappers:
            if id(wrapper) in stepped:
                wrapper.share_known_buffers()
