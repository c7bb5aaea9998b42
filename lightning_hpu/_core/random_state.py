"""Adds the card's generator to the random state that Lightning saves and restores.

Lightning does so around the sanity check, in `lr_find`, in `isolate_rng`, and for the ranks that it spawns.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from lightning_hpu._core import bridge, cards
from lightning_hpu._core.patching import replace

_KEY = "torch.hpu"


def collect(stock: Callable[[bool], dict[str, Any]], include_cuda: bool = True) -> dict[str, Any]:
    states = stock(include_cuda)
    if bridge.is_loaded():
        _finish_pending_draws()
        states[_KEY] = bridge.hpu().random.get_rng_state(0)  # without the index it would acquire a card
    return states


def restore(stock: Callable[[dict[str, Any]], None], rng_state_dict: dict[str, Any]) -> None:
    stock(rng_state_dict)
    if _KEY in rng_state_dict:  # a spawned rank may not have loaded the bridge yet
        bridge.when_loaded(lambda: _set_state(rng_state_dict[_KEY]))


def _set_state(state: Tensor) -> None:
    _finish_pending_draws()
    bridge.hpu().random.set_rng_state(state, 0)


def _finish_pending_draws() -> None:
    """Wait for the bridge's own threads, in which an operator may draw its seed after the call has returned."""
    if cards.is_held():
        bridge.hpu().synchronize()


def install(lightning: Any) -> None:
    """Have this package of Lightning save and restore the card's random state wherever it does CUDA's."""
    # Each of these modules has imported the two functions by name.
    for user in (lightning.utilities.seed, lightning.strategies.launchers.multiprocessing):
        replace(user, "_collect_rng_states", collect)
        replace(user, "_set_rng_states", restore)
