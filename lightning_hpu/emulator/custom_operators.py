"""The bridge's own operators, `torch.ops.hpu`: how one is defined, and the one that DeepSpeed calls."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from lightning_hpu.emulator import shapes
from lightning_hpu.emulator.runtime import core

_ADAMW = (
    "optimizer_adamw(Tensor[] gradient_vec, Tensor(a!)[] weight_vec, Tensor(b!)[] exp_avg_vec,"
    " Tensor(c!)[] exp_avg_sq_vec, Tensor neg_step_t, float beta1, float beta2, float epsilon, {decay}) -> ()"
)

_operators = torch.library.Library("hpu", "FRAGMENT")


def define(schema: str, kernel: Callable[..., Any], on_shapes: Callable[..., Any] | None = None) -> None:
    """Lend a CPU kernel to the card as one launch, whose temporaries take no memory there.

    A kernel that reads values needs `on_shapes`, which gives empty results.
    """

    @torch._disable_dynamo  # a card's kernel is not Python, so nothing traces into it
    def for_the_card(*args: Any, **kwargs: Any) -> Any:
        if not torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.AutocastXPU):  # as in the core
            raise NotImplementedError(f"hpu::{name} has no kernel for the CPU.")
        return kernel(*args, **kwargs)

    name = schema.partition("(")[0]  # with the overload
    _operators.define(schema)
    _operators.impl(name, for_the_card, "CPU")
    _operators.impl(name, on_shapes or kernel, "Meta")


def register(lazy: bool) -> None:
    """The two modes declare the weight decay differently."""
    _operators.define(
        _ADAMW.format(decay="float weight_decay" if lazy else "Tensor weight_decay, bool has_weight_decay")
    )
    _operators.impl("optimizer_adamw", adamw, "HPU")
    define("_fused_(Tensor(a!)[] written, Tensor[] read) -> ()", lambda *_: None)


def is_only_counted(written: list[Tensor], read: list[Tensor]) -> bool:
    """With shapes only, a fused kernel counts as the one launch that it is on a card, and nothing is computed."""
    if shapes.is_active:
        torch.ops.hpu._fused_(written, read)
    return shapes.is_active


@contextmanager
def one_launch() -> Iterator[None]:
    """Gather the operators within into one graph, which is compiled once and kept. Lazy mode does so anyway."""
    if core.is_gathering():
        yield
        return
    core.gather(True)
    try:
        yield
    finally:
        core.gather(False)


@torch.no_grad()
@one_launch()
def adamw(
    gradients: list[Tensor],
    weights: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    descent: Tensor,
    beta1: float,
    beta2: float,
    epsilon: float,
    decay: Tensor | float,
    has_decay: bool = True,
) -> None:
    if is_only_counted([*weights, *means, *squares], gradients):
        return
    descent = descent.squeeze()  # DeepSpeed's factors have a dimension, which a scalar weight lacks
    decay = decay.squeeze() if isinstance(decay, Tensor) else decay
    for gradient, weight, mean, square in zip(gradients, weights, means, squares, strict=True):
        mean.mul_(beta1).add_(gradient, alpha=1 - beta1)
        square.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        if has_decay:
            weight.mul_(decay)
        weight.addcmul_(mean / square.sqrt().add_(epsilon), descent)
