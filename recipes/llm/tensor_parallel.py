"""One model split over several ranks by DeepSpeed inference."""

import io
from contextlib import redirect_stdout
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from lightning_hpu.utilities import convert_parameters

from ..common.errors import RecipeError


def split(model: Any, size: int, device: torch.device, dtype: torch.dtype) -> None:
    """Leave this rank's part of the model, on the host. Each `size` consecutive ranks share one copy."""
    deepspeed = _import_deepspeed()
    deepspeed.init_distributed(dist.get_backend(), verbose=False)
    groups = [dist.new_group(list(range(first, first + size))) for first in range(0, dist.get_world_size(), size)]
    group = groups[dist.get_rank() // size]
    layout = {"tp_size": size, "tp_group": group, "mpu": SimpleNamespace(get_model_parallel_group=lambda: group)}
    buffers = dict(model.named_buffers())  # DeepSpeed would round rotary frequencies to 16 bits
    try:
        with redirect_stdout(io.StringIO()):  # it prints its plan on every rank
            deepspeed.init_inference(model, tensor_parallel=layout, dtype=model.dtype, keep_module_on_host=True)
    except AssertionError as error:
        raise RecipeError(f"DeepSpeed cannot split this {model.config.model_type} model: {error}") from error
    restore_buffers(model, buffers, torch.device("cpu"))
    # DeepSpeed sets its all-reduce up at the first one, which must not fall within a graph.
    deepspeed.comm.inference_all_reduce(torch.zeros(1, dtype=dtype, device=device), group=group)


def move(model: Any, device: torch.device, dtype: torch.dtype) -> None:
    """Weights are cast on the host, one at a time, so that the device never holds more than the result."""
    convert_parameters(model, lambda x: x.to(dtype, memory_format=torch.contiguous_format, copy=True).to(device))
    restore_buffers(model, dict(model.named_buffers()), device)


def use_plain_layers(model: nn.Module) -> None:
    """DeepSpeed's split layers multiply by themselves. These leave that to an `nn.Linear`, which can be converted."""
    from deepspeed.module_inject.layers import LinearAllreduce, LinearLayer

    layer: Any
    for name, layer in list(model.named_modules()):
        if type(layer).forward is LinearLayer.forward and not getattr(layer, "gather_output", False):
            model.set_submodule(name, _linear(layer.weight, layer.bias))
        elif type(layer).forward is LinearAllreduce.forward:
            model.set_submodule(name, _SummedLinear(layer))


class _SummedLinear(nn.Module):
    """Each rank has some of the inputs."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.part, self.bias, self._group = _linear(layer.weight, None), layer.bias, layer.mp_group

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        output: torch.Tensor = self.part(input)
        dist.all_reduce(output, group=self._group)
        return output if self.bias is None else output + self.bias


def _linear(weight: nn.Parameter, bias: Any) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
    layer.weight, layer.bias = weight, bias
    return layer


def restore_buffers(model: Any, buffers: dict[str, torch.Tensor], device: torch.device) -> None:
    for name, buffer in buffers.items():
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, buffer.to(device))


def _import_deepspeed() -> Any:
    """Only now, because DeepSpeed chooses its device when it is imported."""
    try:
        import deepspeed
    except ImportError as error:
        raise RecipeError("Tensor parallelism needs DeepSpeed: pip install deepspeed.") from error
    # On the CPU it would build a shared-memory all-reduce, which crashes under launchers other than its own.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed
