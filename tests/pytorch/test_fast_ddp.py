"""Two real ranks with different data must get the weights that plain PyTorch gets on the joined batch."""

import copy

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torchmetrics import MeanAbsoluteError

from lightning_hpu import FastDDPStrategy, HPUFastDDPStrategy
from lightning_hpu._core.parallel.fast_ddp import slices
from lightning_hpu._core.parallel.fast_ddp.averager import GradientAverager
from lightning_hpu.emulator import counts
from tests.models import (
    Regression,
    WithOwnExpert,
    assert_same_weights,
    batches,
    loader,
    mlp,
    rank,
    search_in_plain_pytorch,
    train_in_plain_pytorch,
    trainer,
    with_line_search,
)
from tests.processes import fork_ranks

pytestmark = pytest.mark.hpu(ranks=2)


@pytest.fixture(params=[("hpu", False), ("hpu", True), ("cpu", False)], ids=["eager", "lazy", "cpu"])
def target(request):
    return request.param


@pytest.fixture
def lazy(target):
    return target[1]


@pytest.fixture
def fit(target, lazy):
    def run(model, data=None, validation=None, **options):
        made = trainer(target[0], **({"strategy": "fast_ddp"} | options))
        made.fit(model, loader(data), validation)
        return made

    return run


@pytest.fixture
def gradient_collectives(monkeypatch):
    sizes, stock = [], dist.all_reduce
    monkeypatch.setattr(dist, "all_reduce", lambda x, *a, **k: (sizes.append(x.nbytes), stock(x, *a, **k))[1])
    return sizes


@pytest.fixture
def small_slices(monkeypatch):
    monkeypatch.setattr(slices, "_LEAST_BYTES", 16)
    monkeypatch.setattr(slices, "_LEAST_MEAN_BYTES", 0)


def test_accumulation_with_a_short_last_window_and_clipping(fit, gradient_collectives):
    model = Regression()
    with torch.no_grad():
        model.net[0].weight.add_(rank())  # rank 0's start counts
    fit(model, accumulate_grad_batches=4, gradient_clip_val=0.1)
    assert_same_weights(model, train_in_plain_pytorch(Regression(), ranks=2, accumulate=4, clip=0.1))
    assert len(gradient_collectives) == 2


class Branches(Regression):
    def __init__(self):
        super().__init__()
        self.only_rank_0, self.some_steps, self.never, self.tied = (nn.Linear(8, 8) for _ in range(4))
        self.tied.weight = self.net[0].weight

    def loss(self, batch, batch_idx=0, of_rank=0):
        x = checkpoint(self.tied, self.net(batch[0]), use_reentrant=True)
        x = self.only_rank_0(x) if of_rank == 0 else x
        x = self.some_steps(x) if batch_idx == 3 and of_rank == 1 else x
        return F.mse_loss(x, batch[1])


@pytest.mark.parametrize("accumulate", [1, 2])
def test_tied_weights_and_parameters_that_only_some_ranks_or_steps_use(fit, accumulate):
    model = Branches()
    made = fit(model, accumulate_grad_batches=accumulate)
    assert_same_weights(model, train_in_plain_pytorch(Branches(), ranks=2, accumulate=accumulate))
    assert model.never.weight not in made.optimizers[0].state


class TestSlices:
    class Deep(Regression):
        """Notes how many collectives have started when the backward pass reaches the first layer."""

        def __init__(self, collectives=()):
            super().__init__(lambda: nn.Sequential(mlp(), mlp(), mlp()))
            self.collectives, self.early = collectives, []

        def loss(self, batch, batch_idx=0, of_rank=0):
            hidden, before = self.net[0](batch[0]), len(self.collectives)
            hidden.register_hook(lambda _: self.early.append(len(self.collectives) - before))
            return F.mse_loss(self.net[1:](hidden), batch[1])

        def configure_optimizers(self):
            groups = [{"params": [p for p in self.parameters() if p.dim() == dim]} for dim in (1, 2)]
            return torch.optim.AdamW(groups, lr=0.05)

    @pytest.mark.parametrize("accumulate", [1, 2])
    def test_they_travel_during_backward_except_in_lazy_mode(
        self, fit, lazy, accumulate, small_slices, gradient_collectives
    ):
        model = self.Deep(gradient_collectives)
        fit(model, accumulate_grad_batches=accumulate, gradient_clip_val=0.1)
        assert_same_weights(model, train_in_plain_pytorch(self.Deep(), ranks=2, accumulate=accumulate, clip=0.1))
        assert len(gradient_collectives) == 7 * 6 // accumulate
        # Two thirds of the gradients are in by then. The first step is only watched.
        assert model.early == ([0] * 6 if lazy else {1: [0, 5, 5, 5, 5, 5], 2: [0, 0, 0, 5, 0, 5]}[accumulate])
        assert not any(p._post_accumulate_grad_hooks for p in model.parameters())

    @pytest.mark.parametrize("target", [("hpu", False), ("cpu", False)], ids=["eager", "cpu"])
    def test_they_follow_the_order_of_arrival_and_an_unused_layer_holds_none_back(
        self, fit, small_slices, gradient_collectives
    ):
        class Backwards(self.Deep):
            def __init__(self, collectives=()):
                super().__init__(collectives)
                self.never = nn.Linear(8, 8)

            def loss(self, batch, batch_idx=0, of_rank=0):
                hidden, before = self.net[2](batch[0]), len(self.collectives)
                hidden.register_hook(lambda _: self.early.append(len(self.collectives) - before))
                first, second = self.net[:2] if of_rank else self.net[1::-1]  # the ranks see different orders
                return F.mse_loss(second(first(hidden)), batch[1])

        model = Backwards(gradient_collectives)
        fit(model, gradient_clip_val=0.1)
        assert_same_weights(model, train_in_plain_pytorch(Backwards(), ranks=2, clip=0.1))
        assert model.early == [0, 5, 5, 5, 5, 5]

    @pytest.mark.parametrize("target", [("hpu", False)], ids=["eager"])
    def test_packing_needs_no_second_copy_of_the_gradients(self, fit):
        class Wide(Regression):
            def on_before_optimizer_step(self, optimizer):
                peaks.append(torch.hpu.max_memory_allocated())

        def net():
            return nn.Sequential(nn.Linear(8, 256), *(nn.Linear(256, 256) for _ in range(32)), nn.Linear(256, 8))

        peaks, model = [], Wide(net, lambda p: torch.optim.SGD(p, lr=0.1, foreach=False))
        fit(model)
        assert peaks[-1] < 2.2 * sum(p.nbytes for p in model.parameters())

    @pytest.mark.parametrize("target", [("hpu", False)], ids=["eager"])
    @pytest.mark.parametrize("is_sliced", [False, True])
    def test_one_launch_fills_each_and_a_step_compiles_nothing(self, fit, is_sliced, request):
        if is_sliced:
            request.getfixturevalue("small_slices")
        readings = []

        class Counted(self.Deep):
            def __init__(self):
                super().__init__()
                self.never = nn.Linear(8, 8)

            def on_before_backward(self, loss):
                readings.append(counts())

            def on_after_backward(self):
                readings[-1] = counts() - readings[-1]

        fit(Counted(), strategy="hpu_single", devices=1)
        passes, model = readings[-1].flushes, Counted()
        readings.clear()
        fit(model)
        assert_same_weights(model, train_in_plain_pytorch(Counted(), ranks=2))
        # The unused layer lies in two slices or in one, and its zeros take a launch in each.
        assert {(cost.flushes - passes, cost.compilations) for cost in readings[2:]} == {(9 if is_sliced else 2, 0)}

    @pytest.mark.filterwarnings("error:.*runs as PyTorch's loop")
    def test_channels_last_and_odd_sizes_keep_their_layout(self, fit, small_slices):
        def make():
            layers = nn.Unflatten(1, (2, 2, 2)), nn.Conv2d(2, 3, 2, padding=1), nn.Conv2d(3, 2, 2), nn.Flatten()
            return Regression(lambda: nn.Sequential(*layers).to(memory_format=torch.channels_last))

        torch.manual_seed(0)
        model = make()
        reference = copy.deepcopy(model)
        fit(model, gradient_clip_val=0.1)
        assert_same_weights(model, train_in_plain_pytorch(reference, ranks=2, clip=0.1))

    def test_shared_and_unused_parameters(self, fit, small_slices):
        model = Branches()
        fit(model)
        assert_same_weights(model, train_in_plain_pytorch(Branches(), ranks=2))

    @pytest.mark.parametrize("target", [("cpu", False)], ids=["cpu"])
    def test_a_module_that_edits_gradients_in_backward_gets_no_early_start(
        self, fit, small_slices, gradient_collectives
    ):
        class Doubling(Regression):
            def backward(self, loss):
                before = len(gradient_collectives)
                (loss / 2).backward()
                assert len(gradient_collectives) == before
                for parameter in self.parameters():
                    parameter.grad.mul_(2)

        model = Doubling(make_optimizer=lambda p: torch.optim.SGD(p, lr=0.1))
        fit(model)
        assert_same_weights(model, train_in_plain_pytorch(Regression(make_optimizer=model.make_optimizer), ranks=2))
        assert len(gradient_collectives) == 4 * 6  # four slices in each step

    @pytest.mark.parametrize("target", [("cpu", False)], ids=["cpu"])
    @pytest.mark.parametrize("from_step", [0, 3])
    def test_a_second_gradient_in_one_pass_is_never_lost(self, fit, from_step, small_slices):
        class Repeating(Regression):
            def loss(self, batch, batch_idx=0, of_rank=0):
                x = self.net[:2](batch[0])
                for _ in range(1 + (batch_idx >= from_step)):
                    x = checkpoint(self.net[2], x, use_reentrant=True)
                return F.mse_loss(x, batch[1])

        model, strategy = Repeating(), FastDDPStrategy(overlap=from_step == 0)
        fit(model, strategy=strategy)
        assert_same_weights(model, train_in_plain_pytorch(Repeating(), ranks=2))
        if from_step:
            with pytest.raises(RuntimeError, match=r"second gradient.*`overlap=False`"):
                fit(Repeating())


def test_layers_unfrozen_within_a_window(fit):
    def make():
        model = Unfreezing(make_optimizer=lambda all: torch.optim.AdamW([p for p in all if p.requires_grad], lr=0.05))
        model.net[0].requires_grad_(False)
        return model

    class Unfreezing(Regression):
        def unfreeze(self, batch_idx, optimizer):
            if batch_idx == 3:
                optimizer.add_param_group({"params": list(self.net[0].requires_grad_().parameters())})

        def on_train_batch_start(self, batch, batch_idx):
            self.unfreeze(batch_idx, self.trainer.optimizers[0])

    model, reference = make(), make()
    fit(model, accumulate_grad_batches=2)
    assert_same_weights(model, train_in_plain_pytorch(reference, 2, accumulate=2, before_batch=reference.unfreeze))


@pytest.mark.parametrize("clip", [None, "lightning", "torch"])
def test_manual_accumulation_averages_once_per_step_and_before_any_clipping(fit, clip, gradient_collectives):
    class Manual(Branches):
        def training_step(self, batch, batch_idx):
            optimizer = self.optimizers()
            self.manual_backward(self.loss(batch, batch_idx, self.global_rank) / 3)
            if batch_idx % 3 == 2:
                if clip == "lightning":
                    self.clip_gradients(optimizer, 0.1)
                elif clip == "torch":
                    nn.utils.clip_grad_norm_(self.parameters(), 0.1)
                optimizer.step()
                optimizer.zero_grad()

    model = Manual()
    model.automatic_optimization = False
    fit(model)
    assert_same_weights(model, train_in_plain_pytorch(Branches(), ranks=2, accumulate=3, clip=clip and 0.1))
    assert len(gradient_collectives) == 2
    assert {type(p.grad) for p in model.parameters()} <= {torch.Tensor, type(None)}


class TestGradientsThatAreGivenOtherMemory:
    class Rebinding(Regression):
        """Assigns to `grad.data`, and leaves the values as they are."""

        def __init__(self, when=None, chosen=slice(None)):
            super().__init__(make_optimizer=lambda p: torch.optim.SGD(p, lr=0.1, weight_decay=0.1))
            self.when, self.chosen = when, chosen
            self.never = nn.Linear(8, 8)
            self.net = self._modules.pop("net")  # the last, and so the first in the buffer

        def rebind(self, when):
            for parameter in list(self.net.parameters())[self.chosen] if when == self.when else ():
                parameter.grad.data = parameter.grad.data * 1

        def on_fit_start(self):
            for parameter in list(self.net.parameters())[self.chosen] if self.when == "hook" else ():
                parameter.register_post_accumulate_grad_hook(lambda p: setattr(p.grad, "data", p.grad * 1))

        def on_after_backward(self):
            self.rebind("after backward")

        def on_before_optimizer_step(self, optimizer):
            self.rebind("before the step")

    @pytest.mark.parametrize("when", ["hook", "after backward", "before the step"])
    def test_they_are_still_averaged(self, fit, when, small_slices):
        model = self.Rebinding(when)
        fit(model, accumulate_grad_batches=2)
        assert_same_weights(model, train_in_plain_pytorch(self.Rebinding(), ranks=2, accumulate=2))

    @pytest.mark.parametrize("when", ["hook", "after backward"])
    def test_so_is_the_first_of_the_buffer_alone(self, fit, when):
        model = self.Rebinding(when, slice(-1, None))
        fit(model, accumulate_grad_batches=2)
        assert_same_weights(model, train_in_plain_pytorch(self.Rebinding(), ranks=2, accumulate=2))


@pytest.mark.parametrize("is_manual", [False, True])
def test_gradients_in_a_flat_buffer_of_the_scripts_stay_there(fit, is_manual, small_slices):
    class Flat(Regression):
        def on_train_start(self):
            sizes = [parameter.numel() for parameter in self.parameters()]
            self.flat = torch.zeros(sum(sizes), device=self.device)
            for number, (parameter, part) in enumerate(zip(self.parameters(), self.flat.split(sizes), strict=True)):
                parameter.grad = part.view_as(parameter).data if number % 2 else part.view_as(parameter)

        def optimizer_zero_grad(self, *_):
            self.flat.zero_()

        def on_before_optimizer_step(self, optimizer):
            self.flat.mul_(0.1 / self.flat.norm())

        def training_step(self, batch):
            if not is_manual:
                return self.loss(batch)
            self.flat.zero_()
            self.manual_backward(self.loss(batch))
            self.flat.mul_(0.1 / self.flat.norm())
            self.optimizers().step()

    def sgd(parameters):
        return torch.optim.SGD(parameters, lr=1)

    model = Flat(make_optimizer=sgd)
    model.automatic_optimization = not is_manual
    fit(model)
    assert_same_weights(model, train_in_plain_pytorch(Regression(make_optimizer=sgd), ranks=2, clip=0.1))


def test_gradients_that_keep_their_graph_are_averaged_and_leave_the_card(fit):
    class KeepsGraph(Regression):
        def backward(self, loss):
            loss.backward(create_graph=True)

    model = KeepsGraph()
    fit(model)
    assert_same_weights(model, train_in_plain_pytorch(Regression(), ranks=2))


def test_a_bare_optimizer_steps_on_averaged_gradients_and_leaves_unused_parameters(fit, gradient_collectives):
    class Bare(Branches):
        def training_step(self, batch, batch_idx):
            optimizer = self.optimizers(use_pl_optimizer=False)
            optimizer.zero_grad()
            self.manual_backward(self.loss(batch, batch_idx, self.global_rank))
            optimizer.step()

    model = Bare()
    model.automatic_optimization = False
    fit(model)
    assert_same_weights(model, train_in_plain_pytorch(Branches(), ranks=2))
    assert len(gradient_collectives) == 6


def test_a_script_that_expects_ddps_wrapper_is_told_what_to_use(fit):
    class Model(Regression):
        def on_train_start(self):
            self.trainer.model.no_sync()

    with pytest.raises(MisconfigurationException, match="block_backward_sync"):
        fit(Model())


class TestParametersOutsideTheOptimizers:
    class StepsItsOwn(Regression):
        """The last layer has an optimizer that the Trainer does not know, which also holds an unused layer."""

        def __init__(self):
            super().__init__()
            self.never = nn.Linear(8, 8)

        def configure_optimizers(self):
            self.own = self.make_optimizer([*self.net[2].parameters(), *self.never.parameters()])
            return self.make_optimizer(self.net[0].parameters())

        def step_own(self):
            self.own.step()
            self.own.zero_grad()

        def on_train_batch_end(self, outputs, batch, batch_idx):
            if (batch_idx + 1) % self.trainer.accumulate_grad_batches == 0:
                self.step_own()

    @staticmethod
    def reference(accumulate=1):
        model = Regression()
        model.never = nn.Linear(8, 8)
        return train_in_plain_pytorch(model, ranks=2, accumulate=accumulate)

    @pytest.mark.parametrize("accumulate", [1, 2])
    def test_they_are_averaged_as_in_ddp(self, fit, accumulate, small_slices):
        model = self.StepsItsOwn()
        fit(model, accumulate_grad_batches=accumulate)
        assert_same_weights(model, self.reference(accumulate))

    def test_also_when_the_trainer_has_no_optimizer(self, fit):
        class ByHand(Regression):
            def configure_optimizers(self):
                return None

            def training_step(self, batch):
                self.zero_grad()
                self.manual_backward(self.loss(batch))
                for parameter in self.parameters():
                    parameter.data -= 0.1 * parameter.grad

        model = ByHand()
        model.automatic_optimization = False
        fit(model)
        reference = Regression(make_optimizer=lambda p: torch.optim.SGD(p, lr=0.1))
        assert_same_weights(model, train_in_plain_pytorch(reference, ranks=2))

    def test_the_trainers_optimizer_can_take_them_over(self, fit, gradient_collectives):
        class HandsOver(self.StepsItsOwn):
            def step_own(self):
                super().step_own()
                if self.global_step == 3:
                    self.trainer.optimizers[0].add_param_group(self.own.param_groups.pop())
                    self.trainer.optimizers[0].state.update(self.own.state)

        model = HandsOver()
        fit(model)
        assert_same_weights(model, self.reference())
        assert len(gradient_collectives) == 3 * 2 + 3

    def test_an_optimizer_from_before_the_move_leaves_none_outside(self, fit, gradient_collectives):
        model = Regression()
        optimizer = model.configure_optimizers()
        model.configure_optimizers = lambda: optimizer
        fit(model)
        assert_same_weights(model, train_in_plain_pytorch(Regression(), ranks=2))
        assert len(gradient_collectives) == 6

    def test_a_teacher_that_gets_no_gradient_costs_nothing(self, fit, gradient_collectives):
        model = Regression()
        model.teacher = nn.Linear(64, 64)
        model.configure_optimizers = lambda: torch.optim.SGD(model.net.parameters())
        fit(model)
        assert len(gradient_collectives) == 6 and sum(gradient_collectives) < model.teacher.weight.nbytes


class GAN(LightningModule):
    def __init__(self, toggle=False):
        super().__init__()
        torch.manual_seed(0)
        self.generator, self.critic, self.toggle = mlp(), mlp(), toggle
        self.automatic_optimization = False

    def losses(self, noise, real):
        yield lambda: F.softplus(-self.critic(self.generator(noise))).mean()
        yield lambda: (F.softplus(self.critic(self.generator(noise).detach())) + F.softplus(-self.critic(real))).mean()

    def training_step(self, batch):
        for optimizer, loss in zip(self.optimizers(), self.losses(*batch), strict=True):
            if self.toggle:
                self.toggle_optimizer(optimizer)
            optimizer.zero_grad(set_to_none=self.toggle)
            self.manual_backward(loss())
            optimizer.step()
            if self.toggle:
                self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters(), lr=0.02) for part in (self.generator, self.critic)]


@pytest.mark.parametrize("toggle", [False, True])
def test_a_gan_with_two_optimizers(fit, toggle, gradient_collectives):
    model, reference = GAN(toggle), GAN()
    fit(model)
    optimizers = reference.configure_optimizers()
    for first, second in zip(batches(of_rank=0), batches(of_rank=1), strict=True):
        joined = map(torch.cat, zip(first, second, strict=True))
        for optimizer, loss in zip(optimizers, reference.losses(*joined), strict=True):
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()
    assert_same_weights(model, reference)
    assert len(gradient_collectives) == 12


def test_an_optimizer_that_calls_its_closure_repeatedly(fit):
    model = with_line_search()
    fit(model, batches(1))
    assert_same_weights(model, search_in_plain_pytorch(steps=1))


def test_every_rank_ends_with_the_buffers_of_rank_0(fit):
    model = Regression(lambda: nn.Sequential(nn.BatchNorm1d(8), mlp()))
    fit(model)
    reference = nn.BatchNorm1d(8)
    for x, _ in batches(of_rank=0):
        reference(x)
    torch.testing.assert_close(list(model.buffers()), list(reference.buffers()))


@pytest.mark.parametrize("strategy", ["fast_ddp", "ddp"])
@pytest.mark.parametrize("is_optimizer_older", [False, True])
def test_what_ddp_is_told_to_ignore_stays_with_its_rank(fit, strategy, is_optimizer_older):
    model = WithOwnExpert()
    if is_optimizer_older:  # than the move to the card
        optimizer = model.configure_optimizers()
        model.configure_optimizers = lambda: optimizer
    fit(model, strategy=strategy)
    assert_same_weights(model, WithOwnExpert.trained_in_plain_pytorch())


@pytest.mark.parametrize("strategy", ["fast_ddp", "ddp"])
def test_an_ignored_layer_stays_with_its_rank_when_it_is_unfrozen(fit, strategy):
    class Unfreezing(WithOwnExpert):
        def training_step(self, batch, batch_idx):
            self.expert.requires_grad_(batch_idx >= 2)
            return super().training_step(batch, batch_idx)

    model = Unfreezing()
    model.expert.requires_grad_(False)
    fit(model, strategy=strategy)
    assert_same_weights(model, WithOwnExpert.trained_in_plain_pytorch(frozen_steps=2))


def test_logging_and_torchmetrics_cover_all_ranks(fit):
    class Model(Regression):
        def validation_step(self, batch):
            self.error.update(*batch)
            self.log("error", self.error)
            self.log("mean", batch[0].mean(), sync_dist=True)
            self.log("largest", batch[0].max().cpu(), sync_dist=True, reduce_fx="max")

    model = Model()
    model.error = MeanAbsoluteError()
    made = fit(model, validation=loader(batches(1, size=2 + rank())))
    x, y = map(torch.cat, zip(*batches(1, 2, of_rank=0), *batches(1, 3, of_rank=1), strict=True))
    expected = {"error": (x - y).abs().mean(), "mean": x.mean(), "largest": x.max()}
    torch.testing.assert_close(dict(made.callback_metrics), expected)
    assert made.strategy.reduce(torch.tensor(2**24 + rank()), reduce_op="sum") == 2**25 + 1
    assert made.strategy.reduce(torch.tensor([2**40 + rank(), -1]), reduce_op="sum").tolist() == [2**41 + 1, -2]


@pytest.mark.parametrize("target", [("hpu", False), ("hpu", True)], ids=["eager", "lazy"])
class TestOnCardsOnly:
    def test_hpu_ddp(self, fit):
        model = Regression()
        fit(model, strategy="hpu_ddp", accumulate_grad_batches=4, gradient_clip_val=0.1)
        assert_same_weights(model, train_in_plain_pytorch(Regression(), ranks=2, accumulate=4, clip=0.1))

    @pytest.mark.skipif(torch.__version__ < "2.10", reason="SyncBatchNorm of stock torch 2.9 refuses the hpu device")
    def test_sync_batchnorm_equals_the_joined_batch(self, fit):
        def make():
            return Regression(lambda: mlp(nn.BatchNorm1d(8)), lambda p: torch.optim.SGD(p, lr=0.1))

        model, reference = make(), make()
        fit(model, sync_batchnorm=True)
        pairs = zip(batches(of_rank=0), batches(of_rank=1), strict=True)
        optimizer = reference.configure_optimizers()
        for pair in pairs:
            reference.loss([torch.cat(parts) for parts in zip(*pair, strict=True)]).backward()
            optimizer.step(), optimizer.zero_grad()
        assert_same_weights(model, reference)

    def test_bf16_on_the_wire_halves_the_bytes(self, fit, small_slices, gradient_collectives):
        def make():
            return Regression(mlp, lambda p: torch.optim.SGD(p, lr=0.1))

        model = make()
        fit(model, strategy=HPUFastDDPStrategy(wire_dtype=torch.bfloat16))
        assert sum(gradient_collectives) == 6 * 2 * sum(p.numel() + 1 for p in model.parameters())
        assert_same_weights(model, train_in_plain_pytorch(make(), ranks=2), atol=1e-3)

    def test_ranks_skip_an_overflowed_step_together(self, fit):
        data = batches(1)
        data[0][1] *= 1e9 if rank() else 1
        model = Regression()
        assert fit(model, data, precision="16-mixed").scaler.get_scale() == 2**15
        assert_same_weights(model, Regression())

    def test_no_gradient_waits_for_an_earlier_slice(self, fit, small_slices):
        fit(TestSlices.Deep())
        assert counts().collective_stalls == 0

    def test_a_step_is_one_collective_over_one_buffer_and_no_wait(self, fit):
        readings, storages = [], []

        class Model(Regression):
            def on_before_optimizer_step(self, optimizer):
                readings.append(counts())
                storages.append(len({p.grad.untyped_storage().data_ptr() for p in self.parameters()}))

        fit(Model())
        spent = readings[5] - readings[2]
        assert (spent.collectives, spent.host_syncs, spent.compilations, max(storages)) == (3, 0, 0, 1)


@pytest.mark.hpu(cards=0)
@pytest.mark.parametrize("overlap", [False, True])
def test_any_pattern_of_use_gives_the_mean_gradient_or_none(overlap, small_slices):
    def check():
        dist.init_process_group("gloo")
        parameters = [nn.Parameter(torch.zeros(shape)) for shape in ((), (3,), (2, 2), (0,))]
        parameters.append(nn.Parameter(torch.zeros(1, 2, 2, 2).to(memory_format=torch.channels_last)))
        optimizer, averager = torch.optim.SGD(parameters), GradientAverager(torch.float32, overlap=overlap)
        used = st.sets(st.integers(0, len(parameters) - 1))

        @settings(max_examples=60, derandomize=True, database=None, deadline=None)
        @given(st.lists(st.tuples(used, used), min_size=1, max_size=3))
        def window(micro_batches):
            optimizer.zero_grad()
            for number, by_rank in enumerate(micro_batches, 1):
                if mine := by_rank[rank()]:
                    averager.before_backward([optimizer], surely_last=number == len(micro_batches))
                    sum(parameters[index].sum() for index in mine).backward()
            averager.before_step(optimizer, [optimizer])
            for index, parameter in enumerate(parameters):
                uses = sum(index in chosen for by_rank in micro_batches for chosen in by_rank)
                assert torch.equal(parameter.grad, parameter + uses / 2) if uses else parameter.grad is None
            averager.after_step(optimizer)

        window()
        dist.barrier()  # as HCCL does at the end, so that the store outlives the last reading

    fork_ranks(check, ranks=2, cards=0)
