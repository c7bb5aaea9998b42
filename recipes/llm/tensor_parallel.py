"""One model split over several ranks by DeepSpeed inference."""

import io
from contextlib import redirect_stdout
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from lightning_hpu.utilities import convert_parameters

from ..common.errors import RecipeError


def split(model: Any, size: int, device: torch.device, dtype: torch.dtype) -> Any:
    """This rank's part of the model, on `device`. Each `size` consecutive ranks share one copy.

    Load the model with `dtype="auto"`: its weights are then views of the mapped files, DeepSpeed narrows the views,
    and only what remains of them is ever read.
    """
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
    # Cast on the host, one at a time, so that the device never holds more than the result.
    convert_parameters(model, lambda x: x.to(dtype, memory_format=torch.contiguous_format, copy=True).to(device))
    restore_buffers(model, buffers, device)
    # DeepSpeed sets its all-reduce up at the first one, which must not fall within a graph.
    deepspeed.comm.inference_all_reduce(torch.zeros(1, dtype=dtype, device=device), group=group)
    return model.eval()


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
