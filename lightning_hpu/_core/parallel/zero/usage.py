"""Finds out which parameters have a gradient on any rank. To ZeRO, a missing gradient is one of zeros."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric.utilities.exceptions import MisconfigurationException
from torch import Tensor, nn

from lightning_hpu._core.cards import CARD
from lightning_hpu._core.distributed import collectives
from lightning_hpu._core.parallel.zero import _internals
from lightning_hpu._core.patching import replaced


class Usage:
    """Tracks the parameters whose `grad` would not be None in plain PyTorch, and averages those that ZeRO does not."""

    def __init__(self, model: nn.Module) -> None:
        self._trained = {
            name: p for name, p in model.named_parameters() if p.requires_grad and _internals.whole_shape(p).numel()
        }
        self._used_here: set[int] = set()  # ids, since the ranks last agreed
        self._used: set[int] = set()  # on any rank, for the coming step
        self._stepped: set[int] = set()  # in the last step; `zero_grad(set_to_none=False)` would keep their gradients
        self._ones = torch.ones(len(self._trained), device=CARD)

    @contextmanager
    def attached(self, engine: Any) -> Iterator[None]:
        """Watch the backward passes, and have the ranks agree on the used parameters when the engine averages."""
        owned = {id(parameter) for parameter in _internals.stepped_parameters(engine)}

        def average(stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            if engine.is_gradient_accumulation_boundary() or engine.zero_optimization_partition_gradients():
                self._agree(engine, owned)
            with self.unfrozen(self._trained.values()):
                stock(*args, **kwargs)
            if engine.is_gradient_accumulation_boundary() and engine.zero_optimization() and dist.get_world_size() > 1:
                for parameter in self._trained.values():
                    if id(parameter) not in owned and parameter.grad is not None:
                        collectives.all_reduce(parameter.grad, CARD, None, "mean")

        with replaced(engine, "allreduce_gradients", average), ExitStack() as hooks:
            for parameter in self._trained.values():
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(lambda p: self._used_here.add(id(p))))
            yield

    def has_gradient(self, parameter: Tensor) -> bool:
        return id(parameter) in self._used or id(parameter) in self._used_here

    @contextmanager
    def unfrozen(self, parameters: Iterable[Tensor]) -> Iterator[None]:
        """Meanwhile unfreeze those that got a gradient before they were frozen, since stage 3 would discard it."""
        frozen = [p for p in parameters if not p.requires_grad and self.has_gradient(p)]
        for parameter in frozen:
            parameter.requires_grad_()
        try:
            yield
        finally:
            for parameter in frozen:
                parameter.requires_grad_(False)

    def note(self, parameter: Tensor, gradient: Tensor | None) -> None:
        """Follow an assignment to `parameter.grad`."""
        self._used_here.discard(id(parameter))
        (self._used.discard if gradient is None else self._used.add)(id(parameter))

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._used = set() if set_to_none else self._used | self._used_here | self._stepped
        self._used_here, self._stepped = set(), set()

    @contextmanager
    def stepping(self) -> Iterator[set[int]]:
        """Give the ids of the parameters to step. The engine then clears all gradients."""
        used = self._used | self._used_here
        yield used
        self._stepped, self._used, self._used_here = used, set(), set()

    def _agree(self, engine: Any, owned: set[int]) -> None:
        """Add up one flag per parameter over the ranks. Only a rank that lacks a gradient waits to read them."""
        here, self._used_here = self._used_here, set()
        self._used |= here
        if dist.get_world_size() == 1:
            return
        has = [id(p) in here if id(p) in owned else p.grad is not None for p in self._trained.values()]
        if all(flag or not p.requires_grad for flag, p in zip(has, self._trained.values(), strict=True)):
            dist.all_reduce(self._ones.clone())
            return
        counts = torch.tensor(has, dtype=torch.float32).to(CARD)
        dist.all_reduce(counts)
        for (name, parameter), flag, count in zip(self._trained.items(), has, counts.tolist(), strict=True):
            if count and not flag and parameter.requires_grad:
                self._used.add(id(parameter))
                _stand_in(engine, name, parameter, is_owned=id(parameter) in owned)


def _stand_in(engine: Any, name: str, parameter: Tensor, *, is_owned: bool) -> None:
    """Add zeros to the average for a parameter that only other ranks have used."""
    from deepspeed.utils import z3_leaf_parameter

    stage = engine.zero_optimization_stage()
    if not is_owned:
        parameter.grad = torch.zeros_like(parameter)
    elif stage == 1:
        _internals.offer_gradient(engine, parameter, torch.zeros_like(parameter))
    elif stage and not z3_leaf_parameter(parameter):  # DeepSpeed itself stands in at stage 0, and in a leaf module
        raise MisconfigurationException(
            f"Other ranks have used `{name}` in this batch and rank {dist.get_rank()} has not, but ZeRO 2 and 3 pair"
            ' the gradients of the ranks in the order in which they arise. Use `strategy="hpu_deepspeed_stage_1"` or'
            ' `"hpu_fast_ddp"`.'
        )
