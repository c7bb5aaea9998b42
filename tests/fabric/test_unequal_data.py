import itertools

import pytest
import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from torch.nn import functional as F

from tests.conformance.bench import Stream
from tests.fabric import loops
from tests.models import assert_same_weights, batches, loader, rank

SHARES = batches(1, of_rank=0), batches(5, of_rank=1)


def set_up(strategy):
    fabric = loops.fabric(strategy)
    net, optimizer = loops.model_and_optimizer()
    return fabric, net, *fabric.setup(net, optimizer)


def in_plain_pytorch(epochs):
    net, optimizer = loops.model_and_optimizer()
    joined = SHARES[0] + SHARES[1]
    for pair in epochs * list(zip(joined[::2], joined[1::2], strict=True)):
        (sum(F.mse_loss(net(x), y) for x, y in pair) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
    return net


@pytest.mark.hpu(ranks=2)
def test_training_shares_the_batches_and_evaluation_keeps_its_own():
    for wrap in (Stream, list):
        fabric, net, model, optimizer = set_up("hpu_fast_ddp")
        data = fabric.setup_dataloaders(loader(wrap(SHARES[rank()])), use_distributed_sampler=False)
        samples = iter(fabric.setup_dataloaders(loader(), use_distributed_sampler=False))
        for _ in range(2):
            for x, y in data:
                fabric.backward(F.mse_loss(model(x), y))
                optimizer.step()
                optimizer.zero_grad()
                if rank() == 0:  # alone, between the steps
                    next(samples)
            assert sum(1 for _ in data) == len(SHARES[rank()])
            if rank() == 1:  # alone
                assert sum(1 for _ in data) == 5
        assert_same_weights(net, in_plain_pytorch(2), atol=loops.FUSED_EPS)

    data = fabric.setup_dataloaders(loader(SHARES[rank()]), use_distributed_sampler=False)
    assert len(data) == len(SHARES[rank()])
    with pytest.raises(MisconfigurationException, match=r"train on \[1, 5\] batches.*`len`"):
        for x, y in data:
            fabric.backward(F.mse_loss(model(x), y))

    data = fabric.setup_dataloaders(loader(Stream(batches(3 + 5 * rank()))))
    with pytest.raises(MisconfigurationException, match="has begun a new epoch before the others"):
        endless = itertools.chain.from_iterable(itertools.repeat(data))
        for _, (x, y) in zip(endless, endless, strict=True):
            fabric.backward(F.mse_loss(model(x), y))
    fabric.barrier()


@pytest.mark.hpu(ranks=2)
@pytest.mark.parametrize("strategy", ["hpu_ddp", "hpu_fast_ddp"])
def test_ordinary_loops_share_the_batches(strategy):
    fabric, _, model, optimizer = set_up(strategy)
    x, y = fabric.to_device(SHARES[0][0])

    def numbers(*counts):
        return fabric.setup_dataloaders(loader(Stream([10 * rank() + i for i in range(counts[rank()])])))

    def step():
        fabric.backward(F.mse_loss(model(x), y))
        optimizer.step()

    def validate_first(data):
        standing = iter(numbers(9, 9))
        for number in data:
            assert len(list(numbers(1, 3))) == (1, 3)[rank()]
            with torch.no_grad():
                next(standing)
            step()
            yield number

    def bare_backward(data):
        for number in data:
            F.mse_loss(model(x), y).backward()
            yield number

    def zipped(data, others=(9, 9)):
        for number, _ in zip(data, numbers(*others), strict=False):
            step()
            yield number

    def both_unequal(data):
        return zipped(data, (5, 3))

    def sample_alone(data):
        samples = iter(numbers(9, 9))
        next(samples)
        for number in data:
            step()
            if rank() == 0:
                next(samples)
            fabric.barrier()
            yield number

    for loop in (validate_first, bare_backward, zipped, both_unequal, sample_alone):
        data = numbers(2, 6)
        for _ in range(2):
            assert list(loop(data)) == ([0, 1, 13, 15], [10, 11, 12, 14])[rank()], loop.__name__

    assert list(zipped(numbers(1, 1))) == [10 * rank()]
    with pytest.raises(MisconfigurationException, match="rank 0 has run out of one after the first step"):
        list(zipped(numbers(1, 3)))
    fabric.barrier()


@pytest.mark.hpu(ranks=2)
def test_what_would_wait_for_ever_is_refused():
    fabric, _, model, _ = set_up("hpu_fsdp")
    empty, unequal = fabric.setup_dataloaders(loader(Stream([])), loader(Stream(SHARES[rank()])))
    with pytest.raises(MisconfigurationException, match="has no batches"):
        next(iter(empty))
    with torch.no_grad():
        assert not list(empty)
        with pytest.raises(MisconfigurationException, match=r"Rank 0 has run out.*sharded weights"):
            for x, _ in unequal:
                model(x)
    fabric.barrier()
