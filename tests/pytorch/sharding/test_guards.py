"""FSDP's guards lie on the sharded model's own tensors, so they hold under Fabric, which has no end of a run."""

from contextlib import suppress

import pytest
import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from torch.distributed.tensor import DTensor

from lightning_hpu.fabric import HPUFSDPStrategy
from tests.fabric import loops
from tests.models import batches
from tests.pytorch.sharding.models import Net, sgd


def both(**options):
    """A sharded model, and its twin in plain PyTorch, each with its batches and its `backward`."""
    fabric = loops.fabric(HPUFSDPStrategy(**options))
    pairs = zip(batches(3, of_rank=0), batches(3, of_rank=1), strict=True)
    joined = [[torch.cat(halves) for halves in zip(*pair, strict=True)] for pair in pairs]
    sharded, twin = (loops.model_and_optimizer(Net)[0] for _ in "12")
    return (fabric.setup_module(sharded), fabric.to_device(batches(3)), fabric.backward), (twin, joined, bare)


def bare(loss):
    loss.backward()


@pytest.mark.hpu(ranks=2)
def test_a_number_covers_all_shards_or_is_refused():
    for offloads in (True, False):
        numbers = []
        for model, data, backward in both(cpu_offload=offloads)[::-1]:
            backward((model(data[0][0]) - data[0][1]).square().mean())
            weight = model.blocks[0].up.weight  # which splits unevenly
            ways = (torch.norm, torch.mean, torch.max, lambda g, w=weight: (w.detach() * g).sum())
            mean = weight.mean().full_tensor() if isinstance(weight, DTensor) else weight.mean()
            ways += (lambda g: g.mean(0, keepdim=True).sum(), lambda g: g.mean(1).sum())
            numbers.append([*(way(weight.grad).item() for way in ways), mean.item()])
        assert numbers[1] == pytest.approx(numbers[0], rel=1e-4)
        if offloads:
            with pytest.raises(MisconfigurationException, match="as if it were whole"):
                weight.grad.var()
        assert weight.grad.norm().full_tensor().item() == pytest.approx(numbers[0][0], rel=1e-4)
        readers = (lambda n: float(f"{n:.6f}"), lambda n: n.tolist(), lambda n: n.cpu().numpy().item())
        assert [read(weight.grad.norm()) for read in readers] == pytest.approx([numbers[0][0]] * 3, rel=1e-4)
        for number in (weight.data.square().sum(), model.state_dict()["first.bias"].sum()):
            for read in (torch.Tensor.item, float, bool, *readers[:2]):
                with pytest.raises(MisconfigurationException, match="only this rank's shard"):
                    read(number.detach())
            with suppress(MisconfigurationException):  # some versions of torch complete a number as it moves
                assert readers[2](number.detach()) == pytest.approx(number.full_tensor().item(), rel=1e-4)
    for way in (
        torch.max,
        torch.mean,
        torch.norm,
        lambda w: w.sum() * 2,
        lambda w: w.norm() ** 2,
        lambda w: w.sum(0)[1],
    ):
        with suppress(MisconfigurationException):  # some versions of torch complete some of these
            assert way(weight.detach()).item() == pytest.approx(way(weight.full_tensor()).item(), rel=1e-4)
    with pytest.raises(MisconfigurationException, match="as if it were whole"):
        weight * torch.ones(5, 8, device=weight.device)
    assert not torch.equal(model.scale, weight) and torch.equal(weight, weight.clone())
    assert isinstance(weight, DTensor) and not torch.overrides.has_torch_function((torch.ones(1),))


@pytest.mark.hpu(ranks=2)
def test_a_penalty_and_an_optimizer_that_the_plugin_does_not_see():
    """Forward passes come between the penalty and the backward pass, and between that and the step."""
    for is_bare in (False, True):
        runs = both()
        for model, data, backward in runs:
            optimizer = sgd(model.parameters())
            for x, y in data:
                (slope,) = torch.autograd.grad(model(x.requires_grad_()).square().sum(), x, create_graph=True)
                (bare if is_bare else backward)((model(y) - x).square().mean() + slope.square().mean() / 50)
                assert model is runs[1][0] or isinstance(model.blocks[0].up.weight, DTensor)
                model(x)
                optimizer.step()
                optimizer.zero_grad()
        loops.assert_weights(runs[0][0], runs[1][0])
