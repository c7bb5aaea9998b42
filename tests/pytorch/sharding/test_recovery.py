"""Training goes on as in plain PyTorch after a caught error, a bare backward pass, or a spell of freezing."""

from contextlib import nullcontext, suppress
from itertools import product

import pytest
import torch

from lightning_hpu.fabric import HPUFSDPStrategy
from tests.fabric import loops
from tests.models import batches, loader, train_in_plain_pytorch
from tests.pytorch.sharding.models import Model, Net, assert_weights, run, sgd


def fail(*_):
    raise torch.OutOfMemoryError


def failing(net, where):
    """Have a pass fail in the middle of the first block, until the returned hook is removed."""

    def hook(_, __, output):
        fail() if where == "forward" else output.register_hook(fail)

    return net.blocks[0].up.register_forward_hook(hook)


def loss(model, batch):
    return (model(batch[0]) - batch[1]).square().mean()


@pytest.mark.hpu(ranks=2)
def test_fsdp_skips_a_batch_that_fails_on_all_ranks():
    cases = [*product(("forward", "backward", "bare"), ("optimizer", "model"), (False, True)), ("forward", None, True)]
    for index, (where, clears, defers) in enumerate(cases):
        fabric = loops.fabric(HPUFSDPStrategy(sharding_strategy="SHARD_GRAD_OP" if index % 3 else "FULL_SHARD"))
        net, twin = (loops.model_and_optimizer(Net)[0] for _ in "12")
        model, data = fabric.setup_module(net), batches(2, of_rank=0)
        optimizer, plain = sgd(model.parameters()), sgd(twin.parameters())
        backward, on_card = torch.Tensor.backward if where == "bare" else fabric.backward, fabric.to_device(data)
        with fabric.no_backward_sync(model) if defers else nullcontext():
            backward(loss(model, on_card[0]))
        with failing(net, where), pytest.raises(torch.OutOfMemoryError):
            backward(loss(model, on_card[1]))
        if clears:
            (model if clears == "model" else optimizer).zero_grad()
        else:
            loss(twin, data[0]).backward()
        for batch, same in zip(on_card, data, strict=True):
            backward(loss(model, batch))
            loss(twin, same).backward()
            for each in (optimizer, plain):
                each.step()
                each.zero_grad()
        loops.assert_weights(model, twin)


class Manual(Model):
    """Tries each batch with an error first, if it is told `where`."""

    def __init__(self, is_bare, where=None):
        super().__init__(sgd)
        self.automatic_optimization, self.is_bare, self.where = False, is_bare, where

    def training_step(self, batch, batch_idx):
        backward = torch.Tensor.backward if self.is_bare else self.manual_backward
        if self.where:
            with failing(self.net, self.where), suppress(torch.OutOfMemoryError):
                backward(self.loss(batch))
        self.optimizers().zero_grad()
        torch.ones(2, device=self.device, requires_grad=True).sum().backward()  # which is not the model's
        backward(self.loss(batch))
        self.optimizers().step()


@pytest.mark.hpu(ranks=2)
def test_fsdp_goes_on_after_an_error_within_a_step_or_a_run():
    expected = train_in_plain_pytorch(Model(sgd), 2, count=3)
    for is_bare, where in product((False, True), ("forward", "backward")):
        assert_weights(run("hpu_fsdp", "fit", Manual(is_bare, where), loader(batches(3))), expected)
    model = Model(sgd)
    with failing(model.net, "backward"), pytest.raises(torch.OutOfMemoryError):
        run("hpu_fsdp", "fit", model, loader(batches(3)))
    assert_weights(run("hpu_fsdp", "fit", model, loader(batches(3))), expected)


class Pausing(Model):
    def loss(self, batch, batch_idx=0, *args, **kwargs):
        self.net.blocks[0].requires_grad_(batch_idx not in (0, 3, 4, 5))
        return super().loss(batch, batch_idx, *args, **kwargs)


@pytest.mark.hpu(ranks=2)
def test_zero_takes_a_bare_backward_pass_and_a_layer_that_is_frozen_for_a_while():
    expected = train_in_plain_pytorch(Model(sgd), 2, count=2)
    paused = train_in_plain_pytorch(Pausing(sgd), 2, count=8, accumulate=2, clip=0.5)
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5}
    for strategy in (f"hpu_deepspeed_stage_{stage}" for stage in (1, 2, "2_offload", 3)):
        assert_weights(run(strategy, "fit", Manual(is_bare=True), loader(batches(2))), expected)
        assert_weights(run(strategy, "fit", Pausing(sgd), loader(batches(8)), **options), paused)


@pytest.mark.hpu
def test_a_folder_is_refused_with_its_remedy_where_a_file_is_needed(tmp_path):
    with pytest.raises(IsADirectoryError, match="consolidate_checkpoint"):
        run("auto", "fit", Model(), loader(), ckpt_path=tmp_path)
