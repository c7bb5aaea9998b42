"""Starts DeepSpeed with its HPU back end, and prepares a model for its engine."""

import importlib.util
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.optim import Optimizer

from lightning_hpu._core import bridge, parameters
from lightning_hpu._core.cards import CARD
from lightning_hpu._core.config import GaudiConfig, export_autocast_lists
from lightning_hpu._core.parallel.shards import is_zero_partitioned
from lightning_hpu._core.parallel.zero import mixed
from lightning_hpu._core.parallel.zero.pretrained import transformers_aware

_NOT_ELEMENTWISE = {"adafactor", "lamb", "lars", "lbfgs", "muon", "novograd", "shampoo", "soap"}


def import_for_hpu(switches: GaudiConfig) -> None:
    """Load the bridge with the autocast lists of these switches, and then DeepSpeed."""
    if not importlib.util.find_spec("deepspeed"):
        raise MisconfigurationException("DeepSpeed is not installed: `pip install deepspeed`.")
    export_autocast_lists(switches, os.environ, too_late=bridge.is_loaded())
    bridge.load()  # DeepSpeed chooses its device when it is imported
    from deepspeed.accelerator import get_accelerator

    if (device := get_accelerator().device_name()) != "hpu":
        raise MisconfigurationException(
            f"DeepSpeed has chosen the {device} device, not the HPU. Unset DS_ACCELERATOR and, if you emulate, start"
            " that before anything imports deepspeed: `lightning-hpu run --emulate` does."
        )
    get_accelerator().apply_hpu_workarounds()  # its engine needs the variables that its import was denied


@contextmanager
def partitioning(config: dict[str, Any], remote_device: str | None, dtype: torch.dtype) -> Iterator[None]:
    """Partition each layer for stage 3 as it is created, with weights of that type."""
    import deepspeed
    from deepspeed.runtime.zero.partition_parameters import DeepSpeedTensorOverride

    on_card = [DeepSpeedTensorOverride.device]  # by default it would also round every new tensor, and so the buffers
    with (
        deepspeed.zero.Init(remote_device=remote_device, config_dict_or_path=config, tensor_overrides=on_card),
        register_module_parameter_registration_hook(lambda _, __, parameter: mixed.cast(parameter, dtype)),
        transformers_aware(config),
    ):
        yield


def partition(model: nn.Module, config: dict[str, Any], remote_device: str | None) -> None:
    """Partition for stage 3, one parameter at a time. The engine would first put the whole model on the card."""
    import deepspeed

    partition_module = partial(deepspeed.zero.Init, remote_device=remote_device, config_dict_or_path=config)

    def partition_one(parameter: nn.Parameter) -> None:
        if not is_zero_partitioned(parameter):
            partition_module(module=nn.ParameterList([parameter]))

    if bridge.is_lazy():  # where DeepSpeed's own way to move a parameter, through `.data`, loses it
        parameters.convert_parameters(model, lambda values: values.to(CARD), then=partition_one)
    partition_module(module=model)
    if missed := [name for name, parameter in model.named_parameters() if not is_zero_partitioned(parameter)]:
        raise RuntimeError(f"DeepSpeed {deepspeed.__version__} has not marked `{missed[0]}` as partitioned.")


def check_optimizers(optimizers: Sequence[Optimizer], schedulers: Sequence[Any], *, is_zero: bool) -> None:
    if not any(group["params"] for optimizer in optimizers for group in optimizer.param_groups):
        raise MisconfigurationException(
            "DeepSpeed trains only with an optimizer. Return one from `configure_optimizers`, or use"
            ' `strategy="hpu_fast_ddp"`.'
        )
    if len(optimizers) > 1 or len(schedulers) > 1:
        raise MisconfigurationException(
            'DeepSpeed takes one optimizer and at most one scheduler. For more, use `strategy="hpu_fsdp"` or'
            ' `"hpu_fast_ddp"`.'
        )
    kind = type(optimizers[0])
    if is_zero and kind.__name__.lower() in _NOT_ELEMENTWISE and not kind.__module__.startswith("deepspeed"):
        raise MisconfigurationException(
            f"{kind.__name__} needs each weight whole and in its shape, but ZeRO steps flat pieces of them. Use"
            ' `strategy="hpu_fast_ddp"`.'
        )
