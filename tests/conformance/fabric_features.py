"""Each function is a row of Fabric's table in docs/features.md. It returns what must equal the reference."""

import copy
import math

import torch
from torch import nn
from torch.optim import lr_scheduler, swa_utils
from torch.utils.data import DataLoader

from tests import models
from tests.conformance.bench import (
    LARGE,
    LIMIT,
    RATE,
    Features,
    Stream,
    WithIdleBlock,
    WithStatistics,
    change_of,
    error,
    named,
    network,
    probe,
    sgd,
    step_by_hand,
)
from tests.conformance.fabric_bench import Loop
from tests.conformance.trainer_bench import Model

FEATURES = feature = Features()


def evaluate(loop):
    loop.model.eval()
    with torch.no_grad():
        output = loop.model(loop.fabric.to_device(probe())).cpu()
    loop.model.train()
    return output


# Gradients


@feature
def accumulation(bench):
    """Gradient accumulation, with and without `no_backward_sync`"""
    results = {}
    for name, skips_sync in (("with", True), ("without", False)):
        loop = bench.loop()
        for index, batch in enumerate(loop.batches(6), start=1):
            with loop.fabric.no_backward_sync(loop.model, enabled=skips_sync and index % 3 != 0):
                loop.fabric.backward(loop.loss(batch) / 3)
            if index % 3 == 0:
                loop.step()
        results |= named(name, loop.results())
    return results


@feature
def fabrics_clipping(bench):
    """`fabric.clip_gradients`, by norm and by value"""
    loop, norms = bench.loop(), []
    ways = [{"max_norm": LIMIT}, {"max_norm": LIMIT, "norm_type": 1}, {"max_norm": LIMIT / 10, "norm_type": math.inf}]
    for batch, way in zip(loop.batches(), [*ways, {"clip_val": LIMIT / 10}], strict=True):
        loop.backward(batch)
        norms.append(loop.fabric.clip_gradients(loop.model, loop.optimizer, **way))
        loop.step()
    return loop.results() | {f"norm {index}": torch.tensor(norm.item()) for index, norm in enumerate(norms[:3])}


@feature
def torchs_clipping(bench):
    """`clip_grad_norm_` and `clip_grad_value_` of torch"""
    loop, norms = bench.loop(), []
    for index, batch in enumerate(loop.batches()):
        loop.backward(batch)
        loop.unscale()
        if index % 2:
            nn.utils.clip_grad_value_(loop.model.parameters(), LIMIT / 10)
        else:
            norms.append(nn.utils.clip_grad_norm_(loop.model.parameters(), LIMIT).item())
        loop.step()
    return loop.results() | {"norms": torch.tensor(norms)}


@feature
def reading_norms(bench):
    """Reading the norm of a gradient with `item()`"""
    loop, gradients = bench.loop(), []

    def read():
        loop.unscale()
        gradients.extend(parameter.grad.norm().item() for parameter in loop.model.parameters())

    return loop.train(2, before_step=read) | {"gradients": torch.tensor(gradients)}


@feature
def reading_norms_of_weights(bench):
    """Reading the norm of a weight with `item()`"""
    loop = bench.loop()
    results = loop.train(1)
    weights = [parameter.norm().item() for parameter in loop.model.parameters()]
    means = [parameter.detach().abs().mean().item() for parameter in loop.model.parameters()]
    return results | {"weights": torch.tensor(weights + means)}


@feature
def editing_gradients(bench):
    """Editing gradients before the step"""
    loop = bench.loop()

    def edit(net=loop.net):
        loop.unscale()
        net.blocks[0].up.weight.grad.mul_(-3)
        net.first.bias.grad.data = net.first.bias.grad.data * -2
        net.blocks[1].up.weight.grad = net.blocks[1].up.weight.grad * 2
        net.last.weight.grad.div_(net.last.weight.grad.norm() * 4)
        net.blocks[1].down.weight.grad = None

    return loop.train(before_step=edit)


@feature
def gradient_hooks(bench):
    """`register_hook` on parameters, before and after `setup`"""
    net = network()
    net.first.weight.register_hook(lambda gradient: gradient * -2)
    net.blocks[0].up.weight.register_hook(torch.tril)
    loop = bench.loop(net)
    net.blocks[1].up.weight.register_hook(torch.triu)
    return loop.train()


@feature
def discarding_gradients(bench):
    """`zero_grad` between a backward pass and the step"""
    loop = bench.loop()
    for index, batch in enumerate(loop.batches()):
        loop.backward(batch[::-1])
        (loop.optimizer, loop.model)[index % 2].zero_grad(set_to_none=index < 2)
        loop.backward(batch)
        loop.step()
    return loop.results()


@feature
def bare_backward(bench):
    """`loss.backward()` in place of `fabric.backward(loss)`"""
    loop = bench.loop()
    for batch in loop.batches():
        loop.loss(batch).backward()
        loop.step()
    return loop.results()


@feature
def gradient_penalty(bench):
    """A gradient penalty"""
    loop = bench.loop()
    for x, y in loop.batches():
        output = loop.model(x.requires_grad_())
        (slope,) = torch.autograd.grad(output.square().sum(), x, create_graph=True)
        loop.fabric.backward(error(output, y) + slope.square().mean() / 50)
        loop.step()
    return loop.results()


@feature
def weight_penalty(bench):
    """A penalty on the weights in the loss"""
    loop = bench.loop()
    for batch in loop.batches():
        loop.fabric.backward(loop.loss(batch) + sum(p.square().sum() for p in loop.model.parameters()) / 50)
        loop.step()
    return loop.results()


# Optimizers


@feature
def schedulers(bench):
    """Schedulers by step and on a plateau"""
    loop = bench.loop()
    by_step = lr_scheduler.ExponentialLR(loop.optimizer, 0.6)
    on_plateau = lr_scheduler.ReduceLROnPlateau(loop.optimizer, factor=0.5, patience=0, threshold=0.99)
    for batch in loop.batches():
        loop.fabric.backward(loss := loop.loss(batch))
        loop.step()
        by_step.step()
        on_plateau.step(loop.fabric.all_reduce(loss.detach()))
    return loop.results()


@feature
def optimizer_apart(bench):
    """`setup_module` and `setup_optimizers`, with an optimizer made before or after"""
    results = {}
    for name in ("before", "after"):
        fabric, net = bench.fabric(), network()
        early = sgd(net.parameters())
        model = fabric.setup_module(net)
        optimizer = fabric.setup_optimizers(early if name == "before" else sgd(model.parameters()))
        results |= named(name, Loop(bench, fabric, net, model, optimizer).train(2))
    return results


@feature
def plain_optimizer(bench):
    """An optimizer that was not set up"""
    fabric, net = bench.fabric(), network(WithStatistics)
    model = fabric.setup_module(net)
    loop = Loop(bench, fabric, net, model, sgd(model.parameters()))
    return loop.train() | {"evaluated": evaluate(loop)}


@feature
def several_optimizers(bench):
    """Several optimizers for one model"""
    fabric, net = bench.fabric(), network()
    second = [*net.first.parameters(), *net.blocks[1].parameters()]
    first = [p for p in net.parameters() if all(p is not other for other in second)]
    model, *optimizers = fabric.setup(net, sgd(first), torch.optim.SGD(second, RATE / 2))
    for index, (x, y) in enumerate(fabric.to_device(bench.batches(4))):
        fabric.backward(error(model(x), y))
        for optimizer in optimizers[: 1 + index % 2]:  # the second gathers the gradients of two batches
            optimizer.step()
            optimizer.zero_grad()
    return {"change": change_of(net)}


@feature
def several_models(bench):
    """Several models that step in turn, as in a GAN"""
    fabric, nets = bench.fabric(), [network(), network()]
    (generator, first), (critic, second) = (fabric.setup(net, sgd(net.parameters())) for net in nets)
    for x, y in fabric.to_device(bench.batches()):
        second.zero_grad()
        fabric.backward(error(critic(generator(x).detach()), -y) + error(critic(y), y))
        fabric.clip_gradients(critic, second, max_norm=2 * LIMIT)
        second.step()
        first.zero_grad()
        fabric.backward(error(critic(generator(x)), y))
        first.step()
    return {"generator": change_of(nets[0]), "critic": change_of(nets[1])}


@feature
def lbfgs(bench):
    """L-BFGS"""
    loop = bench.loop(make_optimizer=lambda p: torch.optim.LBFGS(p, 0.3, max_iter=2))
    (batch,) = loop.batches(1)

    def closure():
        loop.optimizer.zero_grad()
        loop.fabric.backward(loss := loop.loss(batch))
        return loss

    loop.optimizer.step(closure)
    return loop.results()


@feature
def zero_redundancy(bench):
    """`ZeroRedundancyOptimizer`"""

    def start():
        fabric = bench.fabric()
        model = fabric.setup_module(net := network())
        return fabric, net, {"model": model, "optimizer": fabric.setup_optimizers(make(model.parameters()))}

    def train(fabric, model, optimizer):
        for x, y in fabric.to_device(bench.batches(2)):
            optimizer.zero_grad()
            fabric.backward(error(model(x), y))
            fabric.clip_gradients(model, optimizer, max_norm=LIMIT)
            optimizer.step()

    with bench.redundancy_free_sgd() as make:
        fabric, _, state = start()
        train(fabric, **state)
        fabric.save("partitioned.ckpt", state)
        fabric, net, state = start()
        fabric.load("partitioned.ckpt", state)
        train(fabric, **state)
    return {"change": change_of(net)}


# Parameters and buffers


@feature
def changing_parameters(bench):
    """Changing parameters in place, and by `p.data = ...`"""
    loop = bench.loop()
    net = loop.net
    for batch in loop.batches():
        with torch.no_grad():
            net.last.bias.clamp_(-0.05, 0.05)
            net.scale.clamp_(min=0.45)
        net.first.weight.data.clamp_(-0.2, 0.2)
        net.first.bias.data = net.first.bias.data / 2
        loop.backward(batch)
        net.blocks[1].down.weight.data.mul_(0.9)
        net.blocks[1].up.weight.data = net.blocks[1].up.weight.data * 0.8
        loop.step()
    return loop.results()


@feature
def freezing(bench):
    """Freezing layers after `setup`"""
    loop = bench.loop()
    loop.train(2)
    for part in (loop.net.first, loop.net.blocks[0]):
        part.requires_grad_(False)
    return loop.train(3)


@feature
def unfreezing(bench):
    """Unfreezing layers after `setup`"""
    net = network()
    for part in (net.first, net.blocks, net.scale):
        part.requires_grad_(False)
    loop = bench.loop(net)
    net.first.requires_grad_()
    loop.train(2)
    net.blocks[0].requires_grad_()
    net.scale.requires_grad_()
    return loop.train(2)


@feature
def idle_layer(bench):
    """A layer that gets no gradient"""
    return bench.loop(network(WithIdleBlock)).train()


@feature
def outside_the_optimizer(bench):
    """A parameter that no optimizer holds"""
    net = network()
    loop = bench.loop(net, lambda _: sgd(p for name, p in net.named_parameters() if "blocks.1" not in name))
    return loop.train(before_step=lambda: step_by_hand(net.blocks[1].parameters()))


@feature
def moving_average(bench):
    """A moving average of the weights, in a copy that is set up too"""
    net = network()
    kept = copy.deepcopy(net)
    loop = bench.loop(net)
    average = loop.fabric.setup_module(kept)
    for batch in loop.batches():
        loop.backward(batch)
        loop.step()
        with torch.no_grad():
            for old, new in zip(average.parameters(), loop.model.parameters(), strict=True):
                old.lerp_(new, 0.5)
            output = average(loop.fabric.to_device(probe()))
    return loop.results() | {"average": change_of(kept), "output": output.cpu()}


@feature
def averaged_model(bench):
    """`AveragedModel`, or another `deepcopy` after `setup`"""
    loop = bench.loop()
    averaged = swa_utils.AveragedModel(loop.net, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.5))
    for batch in loop.batches():
        loop.backward(batch)
        loop.step()
        averaged.update_parameters(loop.net)
    with torch.no_grad():
        output = averaged(loop.fabric.to_device(probe()))
    return loop.results() | {"average": change_of(averaged.module), "output": output.cpu()}


@feature
def buffers(bench):
    """Buffers, saved or not, follow rank 0"""
    loop = bench.loop(network(WithStatistics))
    return loop.train() | {"evaluated": evaluate(loop), "mean": loop.net.norm.running_mean.cpu()}


@feature
def evaluating(bench):
    """Evaluating between the steps"""
    loop, outputs = bench.loop(), []
    for batch in loop.batches(2):
        loop.backward(batch)
        outputs.append(evaluate(loop))
        loop.step()
        outputs.append(evaluate(loop))
    return loop.results() | {"outputs": torch.stack(outputs)}


# Checkpoints


@feature
def resuming(bench):
    """`fabric.save` and `fabric.load`, to resume"""

    def start():
        loop = bench.loop(network(WithStatistics))
        scheduler = lr_scheduler.ExponentialLR(loop.optimizer, 0.6)
        return loop, {"model": loop.model, "optimizer": loop.optimizer, "scheduler": scheduler, "step": 0}

    loop, state = start()
    loop.train(2)
    state["scheduler"].step()
    loop.fabric.save("resumed.ckpt", state | {"step": 2})
    loop, state = start()
    loop.fabric.load("resumed.ckpt", state)
    state["scheduler"].step()
    return loop.train(2) | {"step": state["step"], "evaluated": evaluate(loop)}


@feature
def loading_midway(bench):
    """`state_dict` and `load_state_dict` between the steps"""
    loop = bench.loop()
    loop.train(1)
    best = copy.deepcopy(loop.model.state_dict())
    loop.train(1)
    loop.model.load_state_dict(best)
    results = named("own", loop.train(1))
    loop.model.load_state_dict({name: value / 2 for name, value in network().state_dict().items()})
    return results | loop.train(1) | {"names": list(best)}


# The loop


@feature
def gathering(bench):
    """`all_gather`, also with gradients, and `all_reduce`"""
    loop = bench.loop()
    for x, y in loop.batches():
        output = loop.model(x)
        rows = loop.fabric.all_gather(output, sync_grads=True).reshape(-1, 8)
        loop.fabric.backward(error(output, y) + (rows[:, None] - rows).square().mean() / 20)
        loop.step()
    mean, total = loop.fabric.all_reduce(y.mean(0)), loop.fabric.all_reduce(y.sum(0), reduce_op="sum")
    return loop.results() | {"mean": mean.cpu(), "sum": total.cpu() * bench.shares / bench.ranks}


@feature
def loaders(bench):
    """`setup_dataloaders`"""
    loop = bench.loop()
    samples = list(zip(*models.batches(1, size=24, of_rank=0)[0], strict=True))
    for batch in loop.fabric.setup_dataloaders(DataLoader(samples, 8 // bench.shares)):
        loop.backward(batch)
        loop.step()
    return loop.results()


@feature
def unequal_training(bench):
    """Training data of unequal length"""
    loop = bench.loop()
    loader = loop.fabric.setup_dataloaders(models.loader(Stream(bench.unequal_batches())))
    for _ in range(2):
        for batch in loader:
            loop.backward(batch)
            loop.step()
    return loop.results()


@feature
def wide_batch(bench):
    """Mixed precision leaves the batch in float32"""
    net, seen = network(), []
    net.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].tolist()))
    loop = bench.loop(net)
    loop.model(loop.fabric.to_device(torch.tensor([LARGE * 2])))
    return {"seen": seen}


@feature
def lightning_module(bench):
    """A LightningModule's `training_step`"""
    fabric, module = bench.fabric(), Model()
    model, optimizer = fabric.setup(module, module.configure_optimizers())
    for batch in fabric.to_device(bench.batches()):
        fabric.backward(model.training_step(batch))
        optimizer.step()
        optimizer.zero_grad()
    return {"change": change_of(module.net)}
