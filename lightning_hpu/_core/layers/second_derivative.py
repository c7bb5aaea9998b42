"""Gives a fused kernel the second derivative that it lacks, from the plain formula."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def twice_differentiable(output: Tensor, plain: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Return a kernel's output for these inputs. A backward pass with `create_graph=True` goes through `plain`."""
    if torch.compiler.is_compiling() or output.grad_fn is None:
        return output
    output.grad_fn.register_hook(_dropped_when_differentiated)
    rerouted: Tensor = _Rerouted.apply(plain, output, *inputs)
    return rerouted


def _dropped_when_differentiated(gradients: tuple[Tensor | None, ...], _: Any) -> tuple[None, ...] | None:
    """Autograd still runs the kernel's backward pass, on zeros, and would differentiate that too."""
    return (None,) * len(gradients) if torch.is_grad_enabled() else None


class _Rerouted(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plain: Callable[..., Tensor], output: Tensor, *inputs: Tensor) -> Tensor:
        ctx.plain = plain
        ctx.save_for_backward(*inputs)
        return output.detach()  # a view could not be changed in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad[2:]
        if not torch.is_grad_enabled():
            return None, gradient, *[None] * len(needed)
        inputs = [x.view_as(x) for x in ctx.saved_tensors]  # one input may follow from another
        trained = [x for x, is_needed in zip(inputs, needed, strict=True) if is_needed]
        found = iter(torch.autograd.grad(ctx.plain(*inputs), trained, gradient, create_graph=True))
        return None, None, *(next(found) if is_needed else None for is_needed in needed)
