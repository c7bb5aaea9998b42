"""Says which ranks read the same data. The consecutive ranks of one tensor-parallel group do."""

import torch.distributed as dist

ranks_per_batch = 1  # the strategy that was set up last decides, for the whole process


def data_rank_and_size() -> tuple[int, int]:
    """Return which share of the data this rank reads, and how many shares there are."""
    if not dist.is_initialized():
        return 0, 1
    return dist.get_rank() // ranks_per_batch, dist.get_world_size() // ranks_per_batch


def data_peers() -> range:
    """List one rank for each share of the data: those that have this rank's place in their groups."""
    return range(dist.get_rank() % ranks_per_batch, dist.get_world_size(), ranks_per_batch)
