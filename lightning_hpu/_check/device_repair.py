"""Reports a device fault that would end the script, and repairs it for this run, so that one check finds them all."""

from typing import Any, Protocol

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_hpu._core.cards import CARD
from lightning_hpu._core.patching import replace
from lightning_hpu._core.torch_internals import tree_leaves, tree_map, tree_map_only
from lightning_hpu.diagnostics.errors import is_device_mix
from lightning_hpu.pytorch._lightning import DeviceDtypeModuleMixin

_NO_CUDA = "and a Gaudi host has no CUDA."


class AddFinding(Protocol):
    def __call__(self, kind: str, message: str, *, is_fatal: bool = True) -> None: ...


class DeviceRepair(TorchFunctionMode):
    def __init__(self, add_finding: AddFinding) -> None:
        super().__init__()
        self._add_finding = add_finding

    def replace_cuda_calls(self) -> None:
        """Those that are no torch functions. This lasts until the process ends."""
        replace(DeviceDtypeModuleMixin, "cuda", self._move_module)
        replace(torch.cuda, "synchronize", self._synchronize)
        replace(torch.autocast, "__init__", self._autocast)

    def _move_module(self, stock: Any, module: torch.nn.Module, device: Any = None) -> torch.nn.Module:
        self._add_finding("cuda", f"This calls `.cuda()`, {_NO_CUDA}")
        return module.to(CARD)

    def _synchronize(self, stock: Any, device: Any = None) -> None:
        self._add_finding("cuda", f"This waits for a GPU, {_NO_CUDA}")

    def _autocast(self, stock: Any, context: Any, device_type: str, *args: Any, **kwargs: Any) -> None:
        if device_type == "cuda" and kwargs.get("enabled", args[1] if args[1:] else True):
            message = 'Autocast for "cuda" does nothing on a card. Use `Trainer(precision=...)`.'
            self._add_finding("cuda", message, is_fatal=False)
        stock(context, device_type, *args, **kwargs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.cuda:
            self._add_finding("cuda", f"This calls `.cuda()`, {_NO_CUDA}")
            return args[0].to(CARD)
        if _is_cuda(kwargs.get("device")) or (func is Tensor.to and any(map(_is_cuda, args))):
            self._add_finding("cuda", f'This asks for the device "cuda", {_NO_CUDA}')
            args, kwargs = tree_map(lambda value: CARD if _is_cuda(value) else value, (args, kwargs))
        try:
            return func(*args, **kwargs)
        except RuntimeError as error:
            left = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor) and leaf.is_cpu]
            if not (left and is_device_mix(error)):
                raise
        self._add_finding(
            "cpu_tensor", f"A tensor of shape {list(left[0].shape)} is on the CPU, and meets one on the card."
        )
        args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to(CARD), (args, kwargs))
        return func(*args, **kwargs)


def _is_cuda(device: Any) -> bool:
    return isinstance(device, str | torch.device) and str(device).startswith("cuda")
