from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_hpu.emulator.runtime import core

from ._utils import Device, _get_device_index

__all__ = [
    "get_rng_state",
    "get_rng_state_all",
    "initial_seed",
    "manual_seed",
    "manual_seed_all",
    "seed",
    "set_rng_state",
    "set_rng_state_all",
]

default_generators: list[torch.Generator] = [core.generator()]


def _generator(device: Device) -> torch.Generator:
    if _get_device_index(device) != 0:
        raise RuntimeError("The hpu has random state for device 0 only.")
    return default_generators[0]


def get_rng_state(device: Device = "hpu") -> Tensor:
    return _generator(device).get_state()


def set_rng_state(new_state: Tensor, device: Device = "hpu") -> None:
    _generator(device).set_state(new_state)


def get_rng_state_all() -> list[Tensor]:
    return [get_rng_state(0)]


def set_rng_state_all(new_states: Sequence[Tensor]) -> None:
    (state,) = new_states
    set_rng_state(state, 0)


def manual_seed(seed: int) -> torch.Generator:
    return _generator(0).manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    manual_seed(seed)


def seed() -> int:
    return _generator(0).seed()


def initial_seed() -> int:
    return _generator(0).initial_seed()
