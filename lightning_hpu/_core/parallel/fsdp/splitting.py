"""Keeps a model's ties and hooks. `parallelize_module` gives each layer that it splits new weights without them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from lightning_hpu._core import torch_internals
from lightning_hpu._core.parallel.fsdp import meta_device


@contextmanager
def keeping_attachments(module: nn.Module) -> Iterator[None]:
    """Give the weights that are split meanwhile the ties and gradient hooks of the old ones, and keep them frozen."""
    names = defaultdict(list)
    for name, parameter in module.named_parameters(remove_duplicate=False):
        names[parameter].append(name)
    ties = [same for same in names.values() if len(same) > 1]
    slots = [
        (owner, key, torch_internals.tensor_hooks(parameter), parameter.requires_grad)
        for owner in module.modules()
        for key, parameter in owner.named_parameters(recurse=False)
    ]
    names.clear()  # or the whole weights would stay in memory
    yield
    _tie(module, ties)
    for owner, key, hooks, is_trained in slots:
        if isinstance(weight := getattr(owner, key, None), DTensor):
            for attribute in hooks.keys() - torch_internals.tensor_hooks(weight).keys():
                setattr(weight, attribute, hooks[attribute])
            if not is_trained and torch.__version__ < "2.13":  # which keeps a weight frozen by itself
                weight.requires_grad_(False)


def tie_as_declared(module: nn.Module) -> None:
    """Restore the ties that the configs of Transformers models name, for those that were built and split at once."""
    for model in meta_device.transformers_in(module):
        _tie(model, ([old, new] for new, old in model.get_expanded_tied_weights_keys().items()))


def _tie(model: nn.Module, ties: Iterable[list[str]]) -> None:
    """Tie again the weights that splitting has parted, or refuse those that are no longer laid out alike."""
    for names in ties:
        now: dict[str, Any] = dict(model.named_parameters(remove_duplicate=False))
        weights = [now[name] for name in names if name in now]
        if len(set(weights)) < 2 or len(weights) < len(names) or not any(isinstance(w, DTensor) for w in weights):
            continue
        layouts = {(w.device_mesh, w.placements, w.shape) if isinstance(w, DTensor) else None for w in weights}
        if len(layouts) > 1 or any(isinstance(part, FSDPModule) for part in model.modules()):
            raise MisconfigurationException(
                f"{' and '.join(f'`{name}`' for name in names)} are one weight, but splitting the model has parted"
                " them. Split neither layer, or split both along the same dimension and tie them again before"
                " `fully_shard`, within one unit."
            )
        for name in names[1:]:
            owner, _, key = name.rpartition(".")
            setattr(model.get_submodule(owner), key, weights[0])
