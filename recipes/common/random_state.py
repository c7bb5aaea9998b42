"""The generators that dropout and noise draw from, for every rank."""

from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn

from .ranks import gather


def collect(trainer: Trainer) -> list[dict[str, Any]]:
    """Call it on every rank."""
    kind = trainer.strategy.root_device.type
    return gather({name: _generator(name).get_rng_state().cpu() for name in {"cpu", kind}})


def restore(trainer: Trainer, states: list[dict[str, Any]]) -> None:
    if len(states) != trainer.world_size or set(states[0]) != {"cpu", trainer.strategy.root_device.type}:
        rank_zero_warn("The checkpoint is from other devices, so dropout and noise start from the seed again.")
        return
    for name, state in states[trainer.global_rank].items():
        _generator(name).set_rng_state(state.cpu())


def _generator(kind: str) -> Any:
    module = torch.random if kind == "cpu" else torch.get_device_module(kind)
    return module.random if kind == "hpu" else module
