"""What the emulator assumes about two cards and HCCL."""

import os

import torch
import torch.distributed as dist

from lightning_hpu._core import bridge
from lightning_hpu._core.cards import CARD, MODULE_ID, VISIBLE_MODULES
from lightning_hpu._selftest.assumptions import assumption, card
from lightning_hpu._selftest.cases import EAGER, LAZY, expect, refused


@assumption(EAGER, ranks=2)
def one_process_a_card() -> None:
    """The bridge picks each rank's module by its local rank, and a module that is held cannot be acquired."""
    dist.init_process_group("gloo")
    modules = os.environ.get(VISIBLE_MODULES, "0,1").split(",")
    expect(int(os.environ[MODULE_ID]), int(modules[dist.get_rank()]))
    if dist.get_rank() == 0:
        bridge.hpu().init()
    dist.barrier()
    if dist.get_rank() == 1:
        os.environ[MODULE_ID] = os.environ[VISIBLE_MODULES] = modules[0]
        with refused("a busy module"):
            bridge.hpu().init()
    dist.barrier()


@assumption(ranks=2)
def hccl_collectives() -> None:
    """HCCL sums, broadcasts, gathers integers exactly, scatters sums, sends objects, and takes `device_id`."""
    dist.init_process_group("hccl", device_id=CARD)
    rank = dist.get_rank()
    total, first, share, objects = card([rank + 1.0]), card([rank + 5]), card([0.0]), [{"from": rank}]
    gathered = [card([0]), card([0])]
    dist.all_reduce(total)
    dist.broadcast(first, 0)
    dist.all_gather(gathered, card([2**24 + rank]))
    dist.reduce_scatter_tensor(share, card([1.0, 10.0]))
    dist.broadcast_object_list(objects, 1)
    expect([x.item() for x in (total, first, *gathered, share)], [3, 5, 2**24, 2**24 + 1, 20 if rank else 2])
    expect(objects, [{"from": 1}])


@assumption(ranks=2)
def hccl_limits() -> None:
    """HCCL sums whole numbers as float32, and refuses AVG and CPU tensors."""
    dist.init_process_group("hccl")
    large = card([(2**24 + 1) * dist.get_rank()])
    dist.all_reduce(large)
    expect(large.item(), 2**24)
    with refused("a CPU tensor"):
        dist.all_reduce(torch.ones(1))
    with refused("AVG"):
        dist.all_reduce(x := card([1.0]), dist.ReduceOp.AVG)
        x.cpu()


@assumption(LAZY, ranks=2)
def hccl_in_graphs() -> None:
    """An HPU graph captures no collective by default."""
    dist.init_process_group("hccl")
    dist.barrier()  # or rank 0, which holds the store, might end before the other has joined
    x, graph = card([1.0]), bridge.hpu().HPUGraph()
    graph.capture_begin()
    with refused("a captured collective"):
        dist.all_reduce(x)


@assumption(LAZY, ranks=2, prepare=lambda: os.environ.update(PT_HPU_ENABLE_LAZY_COLLECTIVES="true"))
def lazy_collectives() -> None:
    """With PT_HPU_ENABLE_LAZY_COLLECTIVES=true, an HPU graph replays a collective."""
    dist.init_process_group("hccl")
    x, graph = card([1.0]), bridge.hpu().HPUGraph()
    graph.capture_begin()
    dist.all_reduce(y := x * 2)
    graph.capture_end()
    x.copy_(card([5.0]))
    graph.replay()
    expect(y.item(), 20)


@assumption(EAGER, ranks=2)
def queued_collectives() -> None:
    """A collective returns before the other rank has joined it, and the host waits where it reads the result."""
    dist.init_process_group("hccl")
    dist.all_reduce(total := card([1.0]))  # the first one connects the cards, and may wait
    if dist.get_rank() == 0:
        dist.all_reduce(total)
    dist.barrier()
    if dist.get_rank() == 1:
        dist.all_reduce(total)
    expect(total.item(), 4)
