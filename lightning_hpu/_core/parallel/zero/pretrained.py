"""Lets Transformers build and load a model while ZeRO 3 partitions each layer, which leaves its weights empty."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.overrides import TorchFunctionMode

from lightning_hpu._core.parallel.shards import is_zero_partitioned, whole

_INITIALISER = "_init_weights"


@contextmanager
def transformers_aware(config: Any) -> Iterator[None]:
    if "transformers" not in sys.modules:
        yield
        return
    from transformers.integrations.deepspeed import HfDeepSpeedConfig

    notice = HfDeepSpeedConfig(config)  # `from_pretrained` fills partitioned parameters only while this is alive
    mode = _WholeWeights()
    try:
        with mode, register_module_module_registration_hook(mode.meet):
            yield
    finally:
        del notice
        for model in mode.models:
            delattr(model, _INITIALISER)


class _WholeWeights(TorchFunctionMode):
    """Gathers weights when Transformers initialises them, and when it compares a head with the embedding."""

    def __init__(self) -> None:
        super().__init__()
        self.models: list[nn.Module] = []
        self._gathered: ExitStack | None = None

    def meet(self, parent: nn.Module, *_: Any) -> None:
        if hasattr(parent, "config_class") and _INITIALISER not in vars(parent):
            setattr(parent, _INITIALISER, partial(self._initialise, getattr(parent, _INITIALISER)))
            self.models.append(parent)

    def _initialise(self, stock: Callable[[nn.Module], None], module: nn.Module) -> None:
        with ExitStack() as self._gathered:
            try:
                stock(module)
            finally:
                self._gathered = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        import deepspeed

        kwargs = kwargs or {}
        for value in (*args, *kwargs.values()):
            if self._gathered and isinstance(value, nn.Parameter) and is_zero_partitioned(value) and not value.numel():
                self._gathered.enter_context(deepspeed.zero.GatheredParameters(value, modifier_rank=0))
        return func(*(map(whole, args) if func is torch.equal else args), **kwargs)
