"""Draws random numbers that differ between a tensor's shards, and agree between its copies."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from lightning_hpu._core import bridge
from lightning_hpu._core.parallel.fsdp import _internals

_SEED = "PL_GLOBAL_SEED"  # by which Lightning's samplers shuffle


def share_state(group: dist.ProcessGroup) -> None:
    """Give the group the generators of its first rank, so that dropout and shuffling agree."""
    shared: list[Any] = [_internals.random_state(), os.environ.get(_SEED)]
    dist.broadcast_object_list(shared, group=group, group_src=0)
    _internals.set_random_state(shared[0])
    if shared[1] is not None:
        os.environ[_SEED] = shared[1]


class ShardSeeds:
    """Takes the place of PyTorch's tracker of the random operators of `DTensor`, which works by offsets.

    Older bridges have no offsets. Newer ones count up to each in Python, one by one from the start of the run.
    """

    distribute_region_enabled = True

    @contextmanager
    def _distribute_region(self, spec: Any, generator: torch.Generator | None = None) -> Iterator[None]:
        """Seed the card by the shard's place for one operator. The seed comes from the generator, so a rerun agrees."""
        place = [
            at for at, kind in zip(spec.mesh.get_coordinate(), spec.placements, strict=True) if not kind.is_replicate()
        ]
        if not place and generator is None:
            yield
            return
        card = bridge.hpu()
        card.synchronize()  # an operator may draw its seed after its call has returned
        own = card.random.get_rng_state(0)
        state = (own if generator is None else generator.get_state()).numpy().tobytes()
        card.random.manual_seed(_seed(state, place))
        try:
            yield
        finally:
            card.synchronize()
            card.random.set_rng_state(own, 0)
            (generator or card.random).manual_seed(_seed(state, "next"))


def _seed(state: bytes, purpose: Any) -> int:
    return int.from_bytes(hashlib.blake2b(state + repr(purpose).encode(), digest_size=7).digest(), "little")
