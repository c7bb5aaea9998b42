"""What loading the bridge changes in torch. The plugin has to cope with these, so the emulator makes them too."""

import _compat_pickle
import functools
import pickle
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, _weights_only_unpickler, nn

from lightning_hpu.emulator import collectives

from ..hpu import random
from ..utils.internal import is_lazy


def overwrite_torch_functions() -> None:
    _replace(torch, "manual_seed", _manual_seed)
    _replace(torch, "seed", _seed)
    _replace(torch.random, "fork_rng", _fork_rng)
    _replace(dist, "init_process_group", _init_process_group)
    _replace(dist, "new_group", _new_group)
    for owner in (dist, dist.distributed_c10d):
        _replace(owner, "destroy_process_group", _destroy_process_group)
    _replace(Tensor, "record_stream", _record_stream)
    if is_lazy():
        _replace(torch, "save", _save)
        _replace(torch, "load", _load)
        _replace(torch.serialization, "_load", _load_archive)
        for method in ("add_module", "__setattr__"):
            _replace(nn.Module, method, _name_submodule)


def _replace(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    stock = getattr(owner, name)
    setattr(owner, name, functools.wraps(stock)(lambda *args, **kwargs: replacement(stock, *args, **kwargs)))


def _manual_seed(stock: Any, seed: int) -> Any:
    random.manual_seed(seed)
    return stock(seed)


def _seed(stock: Any) -> Any:
    seed = stock()
    random.manual_seed(seed)
    return seed


def _fork_rng(stock: Any, *args: Any, device_type: str | None = None, **kwargs: Any) -> Any:
    return stock(*args, device_type=device_type or "hpu", **kwargs)


def _init_process_group(stock: Any, backend: str, *args: Any, device_id: Any = None, **kwargs: Any) -> Any:
    """The backend must be named. `device_id` is dropped."""
    return stock(backend, *args, **kwargs)


def _new_group(stock: Any, ranks: Any = None, timeout: Any = None, backend: Any = None, pg_options: Any = None) -> Any:
    return stock(ranks, timeout, backend, pg_options)


def _destroy_process_group(stock: Any, group: Any = None) -> None:
    """An HCCL group is destroyed behind a barrier. In the bridge that is the group's own doing."""
    if dist.is_initialized() and group != dist.GroupMember.NON_GROUP_MEMBER and "hccl" in dist.get_backend(group):
        collectives.host_barrier(group or dist.distributed_c10d._get_default_group())
    stock(group)


def _record_stream(stock: Any, tensor: Tensor, stream: Any) -> None:
    """Takes the bridge's streams. Work is finished when a kernel returns, so none can outlive a tensor."""
    if tensor.device.type != "hpu":
        stock(tensor, stream)


def _save(stock: Any, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
    """Unties tensors, flattens container types, and uses a protocol that `weights_only=True` refuses elsewhere."""
    if len(args) < 2:
        kwargs.setdefault("pickle_protocol", 4)
    stock(_rebuild(obj, lambda tensor: tensor.detach().clone().cpu()), f, *args, **kwargs)


def _load(stock: Any, f: Any, map_location: Any = None, weights_only: bool = False, **kwargs: Any) -> Any:
    """Unrestricted by default. A callable `map_location` gets tensors, not storages."""
    loaded = stock(f, map_location="cpu", weights_only=bool(weights_only), **kwargs)
    if callable(map_location):
        return _rebuild(loaded, lambda tensor: map_location(tensor, tensor.device))
    device = map_location.get("cpu") if isinstance(map_location, dict) else map_location
    return loaded if device in (None, "cpu") else _rebuild(loaded, lambda tensor: tensor.to(device))


class _WeightsUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        name = f"{_compat_pickle.IMPORT_MAPPING.get(module, module)}.{name}"
        allowed = _weights_only_unpickler._get_allowed_globals() | _weights_only_unpickler._get_user_allowed_globals()
        if name not in allowed:
            raise pickle.UnpicklingError(f"Unsupported class {name}")
        return allowed[name]


def _load_archive(stock: Any, archive: Any, map_location: Any, pickle_module: Any, *args: Any, **kwargs: Any) -> Any:
    """With `weights_only`, the bridge's own unpickler takes protocol 4 too."""
    if pickle_module is _weights_only_unpickler:
        pickle_module = types.SimpleNamespace(Unpickler=_WeightsUnpickler)
    return stock(archive, map_location, pickle_module, *args, **kwargs)


def _rebuild(value: Any, convert: Callable[[Tensor], Any]) -> Any:
    if isinstance(value, dict):
        return {key: _rebuild(item, convert) for key, item in value.items()}
    if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
        items = [_rebuild(item, convert) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return convert(value) if isinstance(value, Tensor) else value


def _name_submodule(stock: Any, parent: nn.Module, name: str, value: Any) -> None:
    is_plain_module = isinstance(value, nn.Module) and not isinstance(value, torch.jit.ScriptModule)
    if is_plain_module and "names_hook" not in vars(value):
        vars(value).update(custom_name=name, names_hook=True)
        value.register_forward_pre_hook(_pre_fwd_hook)
        value.register_forward_hook(_post_fwd_hook, always_call=True)
    stock(parent, name, value)


def _pre_fwd_hook(module: nn.Module, args: Any) -> None:
    """The bridge names graph nodes here. That the hook exists is what callers can notice."""


def _post_fwd_hook(module: nn.Module, args: Any, output: Any) -> None:
    """The bridge names the nodes of the backward pass here."""
