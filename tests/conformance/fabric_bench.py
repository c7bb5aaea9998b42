"""A hand-written loop, which runs under Fabric on the cards and as plain PyTorch for the reference."""

from contextlib import nullcontext

import torch
from lightning.fabric import Fabric
from torch import nn

from lightning_hpu.fabric import HPUModelParallelStrategy
from tests.conformance.bench import TENSOR_PARALLEL, Bench, change_of, error, network, sgd, split_blocks


class PlainPyTorch:
    """Stands in for Fabric in one process on the CPU. Each method is what a loop without Fabric would call."""

    def setup(self, module, *optimizers):
        return (module, *optimizers) if optimizers else module

    def setup_module(self, module):
        return module

    setup_optimizers = setup_dataloaders = to_device = setup_module

    def no_backward_sync(self, module, enabled=True):
        return nullcontext()

    def backward(self, loss, model=None):
        loss.backward()

    def clip_gradients(self, module, optimizer, clip_val=None, max_norm=None, norm_type=2.0):
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        if clip_val is not None:
            return nn.utils.clip_grad_value_(parameters, clip_val)
        return nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)

    def all_gather(self, tensor, sync_grads=False):
        return tensor

    def all_reduce(self, tensor, reduce_op="mean"):
        return tensor

    def save(self, path, state):
        torch.save({name: getattr(part, "state_dict", lambda part=part: part)() for name, part in state.items()}, path)

    def load(self, path, state):
        for name, saved in torch.load(path).items():
            if hasattr(state[name], "load_state_dict"):
                state[name].load_state_dict(saved)
            else:
                state[name] = saved


class FabricBench(Bench):
    def fabric(self):
        if self.accelerator == "cpu":
            return PlainPyTorch()
        strategy = HPUModelParallelStrategy(split_blocks) if self.strategy == TENSOR_PARALLEL else self.strategy
        fabric = Fabric(accelerator="hpu", strategy=strategy, precision=self.precision, devices=self.ranks)
        fabric.launch()
        return fabric

    def loop(self, net=None, make_optimizer=sgd):
        """Set a network up with an optimizer that was made before, as Fabric's manual does."""
        fabric, net = self.fabric(), network() if net is None else net
        return Loop(self, fabric, net, *fabric.setup(net, make_optimizer(net.parameters())))


class Loop:
    """What a script holds after `setup`: its own `net`, and the `model` and `optimizer` that Fabric returned."""

    def __init__(self, bench, fabric, net, model, optimizer):
        self.bench, self.fabric, self.net, self.model, self.optimizer = bench, fabric, net, model, optimizer

    def batches(self, count=4):
        return self.fabric.to_device(self.bench.batches(count))

    def loss(self, batch):
        return error(self.model(batch[0]), batch[1])

    def backward(self, batch):
        self.fabric.backward(self.loss(batch))

    def unscale(self):
        """Undo the loss scaling of `16-mixed`, as a loop must before it reads a gradient."""
        if self.bench.precision == "16-mixed":
            self.fabric.strategy.precision.unscale_gradients(self.optimizer)

    def step(self):
        self.optimizer.step()
        self.optimizer.zero_grad()

    def train(self, count=4, before_step=None):
        for batch in self.batches(count):
            self.backward(batch)
            if before_step:
                before_step()
            self.step()
        return self.results()

    def results(self):
        return {"change": change_of(self.net)}
