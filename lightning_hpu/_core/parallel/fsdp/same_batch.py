"""Makes sure that the ranks of a tensor-parallel group work on the same batches. The hosts compare checksums."""

import threading
from collections import deque
from collections.abc import Sequence
from typing import Any

from lightning.fabric.utilities.exceptions import MisconfigurationException

from lightning_hpu._core.distributed.store import Exchange
from lightning_hpu._core.parallel.fsdp.checksums import checksum
from lightning_hpu._core.parallel.fsdp.mesh import DATA

_MOST_NOTED = 4096  # between two calls of a model


class SameBatch:
    """Notes each batch before its upload, and compares the notes when a model is called.

    Only then are all ranks sure to take part, since one may read a loader alone.
    """

    def __init__(self) -> None:
        self._noted: deque[int] = deque(maxlen=_MOST_NOTED)
        self._exchange = Exchange("same batch")

    def note(self, batch: Any) -> None:
        # A thread that reads ahead has come to another batch on each rank.
        if Exchange.has_peers and threading.current_thread() is threading.main_thread():
            self._noted.append(checksum(batch))

    def require(self, inputs: Any, group_size: int, *, reads_card: bool) -> None:
        """Refuse a call whose inputs, or the batches since the last call, differ within a group. All ranks raise."""
        if not Exchange.has_peers:
            return
        noted = list(self._noted)
        self._noted.clear()
        of_ranks = self._exchange.gather([checksum(inputs, reads_card=reads_card, opens_objects=False), noted])
        for first in range(0, len(of_ranks), group_size):
            calls, batches = zip(*of_ranks[first : first + group_size], strict=True)
            if len(set(calls)) > 1 or not _agree(batches):
                raise MisconfigurationException(
                    f"Ranks {first} to {first + group_size - 1} are a tensor-parallel group and work on one batch"
                    " together, but they got different ones. Call `seed_everything` before you build or split the"
                    " data, as with `random_split`. Leave the sampler to Lightning, or use `StaticLoader`. A data set"
                    " that shards itself, or has its own generator such as `numpy.random.default_rng()`, must choose"
                    f" its share and its seed by `device_mesh[{DATA!r}].get_local_rank()`. A value that differs on"
                    " purpose must stay out of the batch and of `fabric.to_device`; give it to the model as a"
                    " `DTensor`."
                )


def _agree(of_ranks: Sequence[list[int]]) -> bool:
    """Whether all ranks have the batches of the one with the fewest, in that order. One may have logged some more."""
    fewest = min(of_ranks, key=len)
    return all(all(batch in remaining for batch in fewest) for remaining in map(iter, of_ranks))
