"""Counts the FLOPs that a model's forward pass asks for, with those of its backward pass.

It looks at the calls of PyTorch's functions and not at operators, because the bridge has operators of its own for
matrix products, and in lazy mode runs some past the dispatcher.
"""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from lightning_hpu._core.torch_internals import is_in_autograd_function, tree_leaves, tree_map_only

_PRODUCTS = re.compile(
    r"linear|_*r?matmul_*|(add|badd)?b?mm|einsum|tensordot|conv(_transpose)?\dd|lstm|gru|rnn_(tanh|relu)"
    r"|scaled_dot_product_attention|multi_head_attention_forward"
)


class FlopCounter(TorchFunctionMode):
    """Notes the shapes in each matrix product, convolution and attention on the card. It changes no result."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: list[tuple[Callable[..., Any], Any, Any]] = []
        self._in_kernels = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result, name = func(*args, **kwargs), getattr(func, "__name__", "")
        if _PRODUCTS.fullmatch(name) and tree_leaves(result)[0].device.type == "hpu":
            self._calls.append((func, *tree_map_only(Tensor, _without_values, (args, kwargs))))
        elif name.startswith("fp8_gemm"):
            self._in_kernels += 3 * 2 * result.numel() * args[0].shape[-2 if args[1] else -1]
        elif name.startswith("mixture_of_experts"):
            operands: list[Any] = [arg for arg in args if isinstance(arg, Tensor | list | tuple)]
            tokens, table, _, *weights = operands
            passes = 1 + tokens.requires_grad + weights[0][0].requires_grad
            self._in_kernels += passes * 2 * table.numel() * sum(experts[0].numel() for experts in weights)
        return result

    def total(self) -> int:
        """Repeat the calls on tensors without values, forward and backward, under PyTorch's own counter."""
        with FlopCounterMode(display=False) as counter, torch.enable_grad():
            for func, args, kwargs in self._calls:
                if (output := tree_leaves(func(*args, **kwargs))[0]).requires_grad:
                    output.sum().backward()
        return int(counter.get_total_flops()) + self._in_kernels


def _without_values(tensor: Tensor) -> Tensor:
    if tensor.is_cpu:  # such as the lengths of packed sequences
        return tensor
    is_float = tensor.is_floating_point()
    if is_in_autograd_function():  # as in a reentrant checkpoint, whose gradients come later
        is_trained = tensor.requires_grad or not isinstance(tensor, nn.Parameter)
    else:
        is_trained = tensor.requires_grad and torch.is_grad_enabled()
    dtype = torch.float32 if is_float else tensor.dtype  # autocast does not reach the meta device
    return torch.empty(tensor.shape, dtype=dtype, device="meta", requires_grad=is_float and is_trained)
