"""Lets a script run on shapes alone: also on the host, without weight files, and as one of many ranks."""

import linecache
import os
import re
import sys
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_hpu import emulator
from lightning_hpu._check import _internals
from lightning_hpu._check.guards import Guards, is_past_condition
from lightning_hpu._check.script_runner import Stop
from lightning_hpu._core import bridge, stalls, torch_internals
from lightning_hpu._core.distributed.store import Exchange
from lightning_hpu._core.distributed.supervision import supervisor
from lightning_hpu._core.import_hooks import after_import
from lightning_hpu._core.patching import replace
from lightning_hpu.diagnostics.source_lines import Locator

_LARGE = 1 << 18  # elements
_CONDITION = re.compile(r"\b(if|elif|while)\b")
_OF_TRANSFORMERS = ("attn_implementation", "experts_implementation")
_LOCATION = ("subfolder", "revision", "token", "cache_dir", "local_files_only")


class NeedsValues(Stop):
    pass


def start() -> None:
    if bridge.is_installed() and not emulator.is_active():
        raise RuntimeError("An estimate needs the emulator, and so an environment without the Gaudi bridge.")
    emulator.emulate(8)
    bridge.load()
    from lightning_hpu.emulator import shapes

    shapes.start()
    os.environ["LOCAL_RANK"] = "0"  # so Lightning takes the other ranks for started
    replace(dist, "init_process_group", lambda stock, *args, **options: stock(*args, **options, store=dist.HashStore()))
    Exchange.has_peers = supervisor.is_wanted = False
    after_import(
        "transformers.modeling_utils", partial(_skip_weights, "transformers.modeling_utils", "PreTrainedModel")
    )
    after_import(
        "diffusers.models.modeling_utils", partial(_skip_weights, "diffusers.models.modeling_utils", "ModelMixin")
    )


def _skip_weights(module: str, name: str) -> None:
    getattr(sys.modules[module], name).from_pretrained = classmethod(_from_config)


def _from_config(kind: Any, name: Any, *_: Any, config: Any = None, **options: Any) -> Any:
    location = {key: options[key] for key in _LOCATION if options.get(key)}
    dtype = options.get("dtype") or options.get("torch_dtype")
    dtype = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    if not hasattr(kind, "config_class"):  # of Diffusers
        model = kind.from_config(kind.load_config(name, **location))
        return torch.nn.Module.to(model, dtype or torch.float32).eval()
    if not hasattr(config, "to_dict"):
        changes = {key: value for key, value in options.items() if "dtype" not in key}
        config = kind.config_class.from_pretrained(config or name, **changes)
    chosen = {key: options[key] for key in _OF_TRANSFORMERS if options.get(key)}
    return _internals.from_config(kind, config, dtype=dtype or config.dtype or torch.float32, **chosen).eval()


class WithoutValues(torch_internals.DispatchMode):
    """Skips the host's operators on large tensors, and stops a script that steers by a value that is not known."""

    def __init__(self, locator: Locator, guards: Guards) -> None:
        super().__init__()
        self._locator, self._guards = locator, guards

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(issubclass(kind, DTensor) for kind in types):  # it comes back as its local part
            return NotImplemented
        if func.is_view or func.namespace != "aten":
            return func(*args, **kwargs)
        tensors = [value for value in stalls.flattened(args) if isinstance(value, Tensor)]
        if any(tensor.device.type == "hpu" for tensor in tensors):
            self._refuse_steering(func, args, kwargs, tensors)
        elif (
            str(kwargs.get("device") or "cpu") == "cpu"
            and (result := _skipped(func, args, kwargs, tensors)) is not None
        ):
            return result
        return func(*args, **kwargs)

    def _refuse_steering(self, func: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> None:
        from lightning_hpu.emulator import shapes

        stall = stalls.classify(func, args, kwargs, None)
        if stall is None or self._guards.is_answering:
            return
        deciding = tensors[1:] if "index" in func.name() else tensors
        if not any(shapes.is_unknown(tensor) for tensor in deciding if tensor.device.type == "hpu"):
            return
        if (origin := self._locator.caller()) is None:
            if stall == "dynamic_shape" and (place := self._locator.line()):
                self._guards.undecided[place] = None
            return
        line = linecache.getline(*origin.place).strip()
        has_condition = not origin.through and _CONDITION.search(line.partition("#")[0])
        if stall == "dynamic_shape" or (has_condition and not is_past_condition(self._locator.frames()[0])):
            what = "has a shape that depends on" if stall == "dynamic_shape" else "branches on"
            raise NeedsValues(
                f"{origin.place.file}:{origin.place.line}: `{line}` {what} values, and an estimate has only shapes."
                " Mask with `torch.where` in its place, which is also faster on a card. If the line serves only to"
                " print or save, leave it out for the estimate."
            )


def _is_large(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.numel() >= _LARGE


def _skipped(func: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
    """A blank result, or None if the operator is to run."""
    if torch_internals.is_mutable(func):
        is_plain = func.overloadpacket.__name__ not in ("set_", "resize_") and "out" not in kwargs
        return args[0] if is_plain and _is_large(args[0]) and args[0].is_cpu else None
    is_factory = not tensors and "device" in kwargs and bool(args) and isinstance(args[0], list)
    if "empty" in func.name() or not (is_factory or any(_is_large(x) and x.is_cpu for x in tensors)):
        return None
    options = {**kwargs, "device": torch.device("meta")} if "device" in kwargs else kwargs
    try:
        result = func(*torch_internals.tree_map_only(Tensor, partial(_blank, device="meta"), args), **options)
    except (RuntimeError, NotImplementedError):  # its shape depends on values
        return None
    return _blank(result, device="cpu") if _is_large(result) else None


def _blank(like: Tensor, device: str) -> Tensor:
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)
