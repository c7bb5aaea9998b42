import time

import torch.distributed as dist

from lightning_hpu._core.distributed.store import Exchange
from tests.processes import fork_ranks


class SlowReader:
    def __init__(self, store):
        self.store = store

    def __getattr__(self, name):
        if name == "get":
            time.sleep(0.5)
        return getattr(self.store, name)


def test_rank_0_keeps_the_store_until_a_slow_rank_has_read_the_last_exchange():
    def job():
        dist.init_process_group("gloo")
        exchange = Exchange("test")
        if dist.get_rank() == 1:
            exchange._store = SlowReader(exchange._store)
        gathered = [exchange.gather(dist.get_rank() + turn) for turn in range(2)]
        dist.destroy_process_group()
        return gathered

    assert fork_ranks(job, ranks=3, cards=0) == [[[0, 1, 2], [1, 2, 3]]] * 3
