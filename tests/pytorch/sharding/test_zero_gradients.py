"""Under ZeRO, gradients that are missing, or outside the optimizer, have the effect that they have in plain PyTorch."""

import random

import pytest
import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback
from torch import nn
from torch.nn import functional as F

from lightning_hpu import GaudiConfig, emulator
from lightning_hpu.pytorch.strategies import HPUDeepSpeedStrategy, HPUFastDDPStrategy
from tests.models import Regression, batches, loader, train_in_plain_pytorch
from tests.pytorch.sharding.models import assert_weights, run, sgd

OFFLOAD = {"offload_optimizer": True}
EVERY_STAGE = [{"stage": 1}, {"stage": 2}, {"stage": 2, **OFFLOAD}, {"stage": 3}, {"stage": 3, **OFFLOAD}]


def adamw(parameters):
    """Two groups, and an `eps` at which a wrongly scaled gradient shows."""
    parameters = list(parameters)
    return torch.optim.AdamW([{"params": parameters[:3]}, {"params": parameters[3:]}], 0.05, eps=0.01, weight_decay=0.5)


class Routed(Regression):
    """Each batch takes some of five layers, drawn from a seed. The last one never runs."""

    def __init__(self, make_optimizer=adamw, by_rank=False):
        super().__init__(lambda: nn.ModuleList(nn.Linear(8, 8) for _ in range(5)), make_optimizer)
        self.by_rank = by_rank

    def loss(self, batch, batch_idx=0, of_rank=0):
        draws, x = random.Random(batch_idx + 100 * of_rank * self.by_rank), batch[0]
        for index in sorted(draws.sample(range(4), 2)):
            x = self.net[index](x).tanh()
        return F.mse_loss(x.float(), batch[1].float())


@pytest.mark.hpu(ranks=2)
def test_a_parameter_without_a_gradient_keeps_its_weights_and_its_state(lazy, tmp_path):
    expected = train_in_plain_pytorch(Routed(), 2, accumulate=2, clip=0.2, count=8)
    for options in EVERY_STAGE[lazy :: 1 + lazy]:
        strategy = HPUDeepSpeedStrategy(sub_group_size=80, **options)
        runner = run(strategy, "fit", Routed(), loader(batches(8)), accumulate_grad_batches=2, gradient_clip_val=0.2)
        assert_weights(runner, expected)

    twice = Routed()
    optimizer = twice.configure_optimizers()
    twice.configure_optimizers = lambda: optimizer
    train_in_plain_pytorch(train_in_plain_pytorch(twice, 2, count=3), 2, count=3)
    for options in ({"stage": 2, "gaudi_config": GaudiConfig(use_fused_adam=True)}, {"stage": 3})[lazy:]:
        run(HPUDeepSpeedStrategy(**options), "fit", Routed(), loader(batches(3))).save_checkpoint(tmp_path / "run")
        start = {"ckpt_path": tmp_path / "run", "max_epochs": 2}
        resumed = run(HPUDeepSpeedStrategy(**options), "fit", Routed(), loader(batches(3)), **start)
        assert_weights(resumed, twice if options["stage"] == 3 else resumed_with_the_fused_kernel(), atol=2e-4)


def resumed_with_the_fused_kernel():
    """It adds `eps` elsewhere, so the reference is the same kernel under fast DDP."""
    strategy = HPUFastDDPStrategy(gaudi_config=GaudiConfig(use_fused_adam=True))
    return run(strategy, "fit", Routed(), loader(batches(3)), max_epochs=2).lightning_module


@pytest.mark.hpu(ranks=2)
def test_other_optimizers_and_deepspeeds_other_wrappers_skip_too():
    def dampened(parameters):
        return torch.optim.SGD(parameters, 0.2, momentum=0.9, dampening=0.5, weight_decay=0.1)

    for make in (dampened, lambda p: torch.optim.NAdam(p, 0.05, eps=0.01), lambda p: torch.optim.Adagrad(p, 0.05, 0.5)):
        assert_weights(
            run("hpu_deepspeed", "fit", Routed(make), loader()), train_in_plain_pytorch(Routed(make), 2), 1e-4
        )

    expected = train_in_plain_pytorch(Routed(lambda p: torch.optim.AdamW(p, 0.02, weight_decay=0.5)), 2)
    own = {"optimizer": {"type": "AdamW", "params": {"lr": 0.02, "weight_decay": 0.5}}}
    assert_weights(run(HPUDeepSpeedStrategy(config=own | stage(2)), "fit", Routed(), loader()), expected, 5e-4)
    never_run = Routed().net[4].weight
    for config, precision in (
        ({}, "32-true"),
        ({}, "bf16-mixed"),
        (own, "bf16-mixed"),
        (stage(1) | {"data_types": {"grad_accum_dtype": "fp32"}}, "bf16-mixed"),
    ):
        run(HPUDeepSpeedStrategy(config=config), "fit", model := Routed(), loader(batches(2)), precision=precision)
        assert torch.equal(model.net[4].weight, never_run.to(model.net[4].weight.dtype))
        assert not torch.allclose(model.net[1].weight.float(), Routed().net[1].weight, atol=0.005)


def stage(number):
    return {"zero_optimization": {"stage": number}}


@pytest.mark.hpu(ranks=2)
def test_ranks_may_use_different_layers_at_stage_1_and_are_told_so_at_stage_2():
    expected = train_in_plain_pytorch(Routed(by_rank=True), 2, accumulate=2)
    for options in ({}, OFFLOAD):
        strategy = HPUDeepSpeedStrategy(stage=1, **options)
        assert_weights(run(strategy, "fit", Routed(by_rank=True), loader(), accumulate_grad_batches=2), expected)
    with pytest.raises(MisconfigurationException, match="hpu_deepspeed_stage_1"):
        run("hpu_deepspeed_stage_2", "fit", Routed(by_rank=True), loader())


class Dropping(Routed):
    """Drops a gradient in some steps, makes one up in others, and notes which are missing."""

    def on_before_optimizer_step(self, optimizer):
        self.losses.append([parameter.grad is None for parameter in self.parameters()])
        if len(self.losses) % 4 == 0:
            self.net[0].weight.grad = None
            self.net[3].zero_grad()
        else:
            self.net[4].bias.grad = torch.ones(8, device=self.device)

    def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
        optimizer.zero_grad(set_to_none=batch_idx != 2)


@pytest.mark.hpu(ranks=2)
def test_a_gradient_is_none_where_it_would_be_and_may_be_set_to_none():
    class Joined(Dropping):
        def training_step(self, batch, batch_idx):
            self.losses.append(None)
            return sum(self.loss(batches(of_rank=r)[batch_idx], batch_idx) for r in range(2)) / 2

    expected = Joined()
    optimizer = expected.configure_optimizers()
    for index in range(6):
        expected.optimizer_zero_grad(0, index, optimizer)
        expected.training_step(None, index).backward()
        expected.on_before_optimizer_step(optimizer)
        nn.utils.clip_grad_norm_(expected.parameters(), 0.2)
        optimizer.step()
    for options in EVERY_STAGE[:1] + EVERY_STAGE[2:4]:
        assert_weights(
            run(HPUDeepSpeedStrategy(**options), "fit", model := Dropping(), loader(), gradient_clip_val=0.2), expected
        )
        assert model.losses[1::2] == expected.losses[1::2]


@pytest.mark.hpu(ranks=2)
def test_gradients_outside_the_optimizer_are_averaged_and_not_clipped():
    def make(by_rank):
        return Routed(lambda parameters: sgd(list(parameters)[4:]), by_rank)

    class Reading(Callback):
        def on_train_end(self, trainer, module):
            self.seen = [parameter.grad.cpu() for parameter in list(module.parameters())[:4]]

    for number in (1, 2, 3):
        plain, reading = make(number == 1), Reading()
        optimizer = plain.configure_optimizers()
        for index in range(6):
            (sum(plain.loss(batches(of_rank=r)[index], index, r) for r in range(2)) / 4).backward()
            if index % 2:
                nn.utils.clip_grad_value_(optimizer.param_groups[0]["params"], 0.01)
                optimizer.step()
                optimizer.zero_grad()
        options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"}
        runner = run(f"hpu_deepspeed_stage_{number}", "fit", make(number == 1), loader(), callbacks=reading, **options)
        assert_weights(runner, plain)
        torch.testing.assert_close(reading.seen, [parameter.grad for parameter in list(plain.parameters())[:4]])


@pytest.mark.hpu(ranks=2)
def test_a_step_waits_for_the_other_ranks_flags_only_if_it_lacks_a_gradient():
    class Counting(Callback):
        def on_train_batch_start(self, *_):
            self.start = emulator.counts()

        def on_train_batch_end(self, *_):
            self.waits = (emulator.counts() - self.start).host_syncs

    for model, waits in ((Regression(), 1), (Routed(), 2)):  # one is DeepSpeed's own, for the gradient's norm
        run("hpu_deepspeed", "fit", model, loader(batches(3)), callbacks=(counting := Counting()))
        assert counting.waits == waits


@pytest.mark.hpu
def test_a_renamed_partition_of_deepspeed_raises_instead_of_losing_edits():
    for number, name in ((2, "single_partition_of_fp32_groups"), (3, "fp32_partitioned_groups_flat")):

        class Renaming(HPUDeepSpeedStrategy):
            def _initialize_deepspeed_train(self, model, name=name):
                super()._initialize_deepspeed_train(model)
                delattr(self.deepspeed_engine.optimizer, name)

        with pytest.raises(AttributeError, match=name):
            run(Renaming(stage=number), "fit", Regression(), loader())
