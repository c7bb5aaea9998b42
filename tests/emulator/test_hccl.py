import threading

import pytest
import torch
import torch.distributed as dist

from lightning_hpu.emulator import counts

pytestmark = pytest.mark.hpu(ranks=2)


def card(values, dtype=None):
    return torch.tensor(values, dtype=dtype).to("hpu")


def test_collectives_give_the_right_values(lazy):
    dist.init_process_group("hccl")
    rank = dist.get_rank()
    total, first, gathered, share = card([rank + 1.0]), card([rank + 5]), card([0, 0]), card([0.0])
    dist.all_reduce(total)
    dist.broadcast(first, 0)
    dist.all_gather(list(gathered.chunk(2)), card([2**24 + rank]))
    dist.reduce_scatter(share, [card([1.0]), card([10.0])])
    assert [x.tolist() for x in (total, first, gathered, share)] == [[3], [5], [2**24, 2**24 + 1], [[2], [20]][rank]]
    assert counts().collectives == 4

    message, objects = card([rank + 7.0]), [{"from": rank}]
    dist.send(message, 1) if rank == 0 else dist.recv(message, 0)
    dist.broadcast_object_list(objects, 1)
    assert (message.item(), objects) == (7, [{"from": 1}])


def test_hccl_refuses_and_rounds_as_on_a_card():
    dist.init_process_group("hccl")
    with pytest.raises(RuntimeError, match="Unsupported ReduceOp"):
        dist.all_reduce(card([1.0]), dist.ReduceOp.AVG)
    with pytest.raises(RuntimeError, match="cpu"):
        dist.all_reduce(torch.ones(1))
    large = card([(2**24 + 1) * dist.get_rank()])
    dist.all_reduce(large)
    assert (large.item(), large.dtype) == (2**24, torch.int64)


@pytest.mark.parametrize(
    "wait", [lambda work, _: work.get_future(), lambda work, _: work.wait(), lambda _, total: total.tolist()]
)
def test_other_threads_run_while_a_rank_waits_for_a_collective(wait):
    dist.init_process_group("hccl")
    store, total = dist.group.WORLD.get_group_store(), card([1.0])
    if dist.get_rank():
        store.wait(["thread has run"])
    work = dist.all_reduce(total, async_op=True)
    if not dist.get_rank():
        threading.Timer(0.05, store.set, ("thread has run", "")).start()
    wait(work, total)
    assert total.item() == 2
