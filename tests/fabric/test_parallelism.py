"""What the table of features does not reach: ranks that differ in what they do, and what a step costs."""

import gc
import itertools

import pytest
import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import LightningModule
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook, bf16_compress_hook
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook

from lightning_hpu import emulator
from lightning_hpu._core.parallel.fast_ddp import slices
from lightning_hpu._core.parallel.shards import whole
from lightning_hpu.fabric import HPUPrecision
from tests import models
from tests.fabric.loops import fabric

INPUTS = torch.randn(4, 2, 3, 4, generator=torch.Generator().manual_seed(0))  # step, rank, row, feature


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))


def loss(net, x):
    return (net(x) - x).square().mean()


def assert_same_weights(net, plain):
    torch.testing.assert_close([p.detach().cpu() for p in net.parameters()], [p.detach() for p in plain.parameters()])


@pytest.mark.hpu(ranks=2)
def test_under_fast_ddp_a_rank_may_leave_out_a_backward_pass_and_still_clip(lazy):
    run, plain = fabric("hpu_fast_ddp"), network()
    net = network()
    net, optimizer = run.setup(net, torch.optim.SGD(net.parameters(), 0.5))
    reference = torch.optim.SGD(plain.parameters(), 0.5)
    for step, inputs in enumerate(INPUTS):
        present = [0] if step == 2 else [0, 1]
        if run.global_rank in present:
            run.backward(loss(net, inputs[run.global_rank].to(run.device)))
        run.clip_gradients(net, optimizer, max_norm=0.1)
        (sum(loss(plain, inputs[rank]) for rank in present) / 2).backward()
        nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
        for each in (optimizer, reference):
            each.step()
            each.zero_grad()
    assert_same_weights(net, plain)


@pytest.mark.hpu(ranks=2)
def test_fast_ddp_averages_once_for_two_optimizers_and_lets_one_rank_evaluate_alone():
    run, net = fabric("hpu_fast_ddp"), network()
    net[0].register_buffer("count", torch.full((), float(run.global_rank + 1)), persistent=False)
    net, *optimizers = run.setup(net, *(torch.optim.SGD(net[index].parameters(), 0.1) for index in (0, 2)))
    x = INPUTS[0, run.global_rank].to(run.device)
    before = emulator.counts().collectives
    run.backward(loss(net, x))
    for optimizer in optimizers:
        optimizer.step()
    assert emulator.counts().collectives - before == 3  # the gradients, and the buffers after each step
    if run.is_global_zero:
        probe = x.clone().requires_grad_()
        torch.autograd.grad(net(probe).sum(), probe)
        assert emulator.counts().collectives - before == 3


@pytest.mark.hpu(ranks=2)
def test_ddp_keeps_its_communication_hook_while_layers_are_frozen_in_turn(lazy):
    run, plain, calls = fabric("hpu_ddp"), network(), []
    net = network()
    net, optimizer = run.setup(net, torch.optim.SGD(net.parameters(), 0.5))
    net._forward_module.register_comm_hook(None, lambda _, bucket: calls.append(1) or allreduce_hook(None, bucket))
    reference = torch.optim.SGD(plain.parameters(), 0.5)
    for step, inputs in enumerate(INPUTS):
        for layers in (net.module, plain):
            layers[0].requires_grad_(step % 2 == 0)
            layers[2].requires_grad_(step % 2 == 1)
        run.backward(loss(net, inputs[run.global_rank].to(run.device)))
        loss(plain, inputs).backward()
        for each in (optimizer, reference):
            each.step()
            each.zero_grad()
    assert len(calls) == len(INPUTS)
    assert_same_weights(net, plain)


@pytest.mark.hpu(ranks=2)
def test_ddp_compresses_gradients_also_after_a_layer_is_unfrozen():
    # At the full rank of these gradients, PowerSGD loses nothing.
    state = PowerSGDState(None, matrix_approximation_rank=4, start_powerSGD_iter=2, min_compression_rate=0)
    for hook, tolerance in ((bf16_compress_hook, 1e-2), (powerSGD_hook, 1e-4)):
        run, plain, net = fabric("hpu_ddp"), network(), network()
        net[0].requires_grad_(False)
        net = run.setup(net)
        net._forward_module.register_comm_hook(state if hook is powerSGD_hook else None, hook)
        for step, inputs in enumerate([*INPUTS, *INPUTS]):
            for layers in (net.module, plain):
                layers[0].requires_grad_(step >= 4)
                layers.zero_grad()
            run.backward(loss(net, inputs[run.global_rank].to(run.device)))
            loss(plain, inputs).backward()
            gradients = ([parameter.grad for parameter in each.parameters()] for each in (net, plain))
            torch.testing.assert_close(*gradients, atol=tolerance, rtol=0, check_device=False)
        run.strategy.teardown()
    assert sum(map(len, state.error_dict.values())) == sum(map(torch.numel, plain.parameters()))


@pytest.mark.hpu(ranks=2)
@pytest.mark.parametrize("strategy", ["hpu_fast_ddp", "hpu_ddp"])
def test_the_trainer_averages_a_layer_that_is_unfrozen_outside_the_optimizer(strategy):
    class Model(LightningModule):
        def __init__(self):
            super().__init__()
            self.net = network()
            self.net[0].requires_grad_(False)

        def on_train_batch_start(self, batch, index):
            self.net[0].requires_grad_(index > 0)

        def training_step(self, batch):
            return loss(self.net, batch if batch.is_cpu else batch[self.global_rank])

        @torch.no_grad()
        def on_train_batch_end(self, *_):
            for parameter in self.net[0].parameters():
                if parameter.grad is not None:
                    parameter.sub_(parameter.grad)
                    parameter.grad = None

        def configure_optimizers(self):
            return torch.optim.SGD(self.net[2].parameters(), 0.5)

    model, plain = Model(), Model()
    models.trainer("cpu", devices=1, strategy="auto").fit(plain, models.loader(list(INPUTS)))
    models.trainer("hpu", devices=2, strategy=strategy).fit(model, models.loader(list(INPUTS)))
    assert_same_weights(model, plain)


@pytest.mark.hpu
def test_keep_wide_must_name_a_layer_of_some_model():
    def first_pass(name):
        run = fabric(plugins=HPUPrecision("fp8", keep_wide=[name]))
        first = run.setup(network())
        run.setup(nn.ModuleDict({"encoder": nn.Linear(4, 4)}))
        return first(torch.ones(2, 4, device=run.device))

    assert first_pass("encoder").shape == (2, 4)
    with pytest.raises(MisconfigurationException, match="'encodr', which names no layer"):
        first_pass("encodr")


@pytest.mark.hpu(ranks=2)
def test_under_fast_ddp_a_gradient_that_is_kept_past_zero_grad_keeps_its_values(lazy):
    def gradients(net, inputs, backward, keep, reads_at_once):
        backward(loss(net, inputs[0]))
        kept = [keep(parameter.grad) for parameter in net.parameters()]
        net.zero_grad()
        early = [gradient.clone() for gradient in kept] if reads_at_once else []
        backward(loss(net, inputs[1]))
        return [gradient.cpu() for gradient in (*early, *kept, *(parameter.grad for parameter in net.parameters()))]

    for count in (1, 2):  # with two models, gradients are averaged only when they are read
        for way in itertools.product((lambda gradient: gradient, torch.Tensor.detach), (False, True)):
            run = fabric("hpu_fast_ddp")
            net, *_others = [run.setup(network()) for _ in range(count)]
            actual = gradients(net, INPUTS[:, run.global_rank].to(run.device), run.backward, *way)
            torch.testing.assert_close(actual, gradients(network(), INPUTS, torch.Tensor.backward, *way))


@pytest.mark.hpu(ranks=2)
def test_under_fast_ddp_a_gradient_stays_the_same_object_and_zero_grad_frees_its_slice(lazy):
    run, net, plain = fabric("hpu_fast_ddp"), network(), network()
    net, held = run.setup(net), None
    for inputs in INPUTS:
        run.backward(loss(net, inputs[run.global_rank].to(run.device)))
        loss(plain, inputs).backward()
        held = held or [parameter.grad for parameter in net.parameters()]
        torch.testing.assert_close(held, [parameter.grad for parameter in plain.parameters()], check_device=False)
        for each in (net, plain):
            each.zero_grad(set_to_none=False)
    before, size = torch.hpu.memory_allocated(), sum(gradient.nbytes for gradient in held)
    del held
    net.zero_grad()
    assert before - torch.hpu.memory_allocated() >= size


@pytest.mark.hpu(ranks=2)
def test_fast_ddp_refuses_a_parameter_that_has_changed_its_size_and_a_redundancy_optimizer_from_the_cpu():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    run, net = fabric("hpu_fast_ddp"), nn.Linear(4, 4, bias=False)
    with pytest.raises(MisconfigurationException, match=r"after `fabric\.setup_module`"):
        run.setup(net, ZeroRedundancyOptimizer(net.parameters(), torch.optim.SGD))
    run.strategy.teardown()
    model, x = run.setup(net), torch.ones(2, 4, device=run.device)
    run.backward(model(x).sum())
    model.zero_grad()
    net.weight.data = net.weight.data.repeat(2, 1)
    with pytest.raises(RuntimeError, match="changed its size"):
        run.backward(model(x).sum())


@pytest.mark.hpu(ranks=2)
def test_a_critic_frozen_in_turn_a_frozen_copy_and_a_parameter_of_the_loss():
    def train(inputs, set_up, backward, device):
        generator, critic, frozen = network(), network(), network().requires_grad_(False)
        scale = nn.Parameter(torch.full((4,), 1.0 + (device.type == "hpu" and models.rank()), device=device))
        generator, first = set_up(generator, torch.optim.SGD([*generator.parameters(), scale], 0.1))
        critic, second = set_up(critic, torch.optim.SGD(critic.parameters(), 0.1))
        frozen = set_up(frozen)
        for x in inputs:
            critic.requires_grad_(True)
            second.zero_grad()
            backward(loss(critic, generator(x).detach()))
            second.step()
            critic.requires_grad_(False)
            first.zero_grad()
            backward(loss(critic, generator(x) + frozen(x)) + (scale * x).mean())
            first.step()
        return [whole(p).detach().cpu() for p in (scale, *generator.parameters(), *critic.parameters())]

    expected = train(INPUTS, lambda *given: given if given[1:] else given[0], torch.Tensor.backward, INPUTS.device)
    for strategy in ("hpu_fast_ddp", "hpu_ddp", "hpu_fsdp"):
        run = fabric(strategy)
        for backward in (run.backward, torch.Tensor.backward):
            actual = train(INPUTS[:, run.global_rank].to(run.device), run.setup, backward, run.device)
            torch.testing.assert_close(actual, expected, msg=strategy)
        run.strategy.teardown()


@pytest.mark.hpu(ranks=2)
@pytest.mark.parametrize("strategy", ["hpu_fast_ddp", "hpu_ddp"])
def test_a_batch_whose_backward_pass_fails_on_all_ranks_can_be_skipped(strategy, monkeypatch):
    def fail(_):
        raise MemoryError

    monkeypatch.setattr(slices, "_ends", lambda sizes: list(range(1, len(sizes) + 1)))  # so that some have started
    monkeypatch.setattr(slices, "_LEAST_MEAN_BYTES", 0)
    run, plain, net = fabric(strategy), network(), network()
    model, optimizer = run.setup(net, torch.optim.SGD(net.parameters(), 0.5))
    reference = torch.optim.SGD(plain.parameters(), 0.5)
    for step, inputs in enumerate(INPUTS):
        optimizer.zero_grad()
        if step == 2:
            hook = net[0].register_forward_hook(lambda _, __, output: output.register_hook(fail) and None)
            with hook, pytest.raises(MemoryError):
                run.backward(loss(model, inputs[run.global_rank].to(run.device)))
            continue
        run.backward(loss(model, inputs[run.global_rank].to(run.device)))
        optimizer.step()
        reference.zero_grad()
        loss(plain, inputs).backward()
        reference.step()
    assert_same_weights(net, plain)


@pytest.mark.hpu(ranks=2)
def test_the_trainers_ddp_averages_a_bare_backward_pass_of_manual_optimisation(lazy):
    class Model(LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.automatic_optimization = network(), False

        def training_step(self, batch, index):
            self.optimizers().zero_grad()
            value = loss(self.net, batch if batch.is_cpu else batch[self.global_rank])
            self.manual_backward(value) if index % 2 else value.backward()
            nn.utils.clip_grad_norm_(self.parameters(), 0.1)
            self.optimizers().step()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.5)

    model, plain = Model(), Model()
    models.trainer("cpu", devices=1, strategy="auto").fit(plain, models.loader(list(INPUTS)))
    models.trainer("hpu", devices=2, strategy="hpu_ddp").fit(model, models.loader(list(INPUTS)))
    assert_same_weights(model, plain)


@pytest.mark.hpu(ranks=2)
@pytest.mark.parametrize("strategy", ["hpu_fast_ddp", "hpu_ddp", "hpu_fsdp"])
def test_the_ranks_may_let_go_of_earlier_models_at_different_times(strategy):
    run, kept = fabric(strategy), []
    for fold, inputs in enumerate(INPUTS):
        net, scale = network().append(nn.BatchNorm1d(4)), nn.Parameter(torch.ones(4, device=run.device))
        net, optimizer = run.setup(net, torch.optim.SGD([*net.parameters(), scale], 0.1))
        run.backward(loss(net, scale * inputs[run.global_rank].to(run.device)))
        optimizer.step()
        first, second = run.all_gather(scale.detach()).cpu()
        assert torch.equal(first, second) and not torch.equal(first, torch.ones(4))
        if run.is_global_zero:
            kept.append(optimizer if fold % 2 else net)
        del net, optimizer, scale
        gc.collect()
