import os
from typing import Any

import torch.distributed as dist


def job_store(topic: str) -> dist.Store:
    """A connection of its own to the job's key-value store, through which ranks talk without their cards."""
    assert dist.group.WORLD is not None
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # torchrun's store outlives a restart
    shared: Any = dist.group.WORLD.get_group_store()
    return dist.PrefixStore(f"lightning_hpu/{attempt}/{topic}", shared.clone())
