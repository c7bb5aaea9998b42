"""Linear layers on a CPU, for the few rows of a decoding step.

Such a product is bound by reading the weights, and MKL leaves much of that to one core. As a batch of products with
slabs of the weight's rows, it is the same arithmetic, and every core reads its share.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

_FEW_ROWS = 32
_SLABS_PER_THREAD = 4


class SlabLinears:
    def __init__(self, model: nn.Module) -> None:
        plain = (layer for layer in model.modules() if type(layer) is nn.Linear and "forward" not in vars(layer))
        self._forwards = {layer: partial(_forward, layer) for layer in plain}

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Outside this, the model is as it was."""
        # Autocast keeps its cast of a weight, but would cast a view of it anew in every step.
        forwards = {} if torch.is_autocast_enabled("cpu") else self._forwards
        for layer, forward in forwards.items():
            vars(layer)["forward"] = forward
        try:
            yield
        finally:
            for layer in forwards:
                del vars(layer)["forward"]


def _forward(layer: nn.Linear, input: Tensor) -> Tensor:
    weight, bias, threads = layer.weight, layer.bias, torch.get_num_threads()
    height, width = weight.shape
    slabs, rows = math.gcd(height, _SLABS_PER_THREAD * threads), input.numel() // width
    if slabs < threads or rows > _FEW_ROWS or weight.dtype != torch.float32:
        return nn.functional.linear(input, weight, bias)
    columns = input.reshape(rows, width).T.expand(slabs, width, rows)
    product = torch.bmm(weight.reshape(slabs, -1, width), columns).view(height, rows)
    output = product.T.reshape(*input.shape[:-1], height).contiguous()
    return output if bias is None else output.add_(bias)
