"""Stock optimizers and clipping launch few operators, compile nothing after their first steps, and stay exact."""

from functools import partial

import pytest
import torch
from torch import nn, optim

from lightning_hpu._core.kernels import foreach
from lightning_hpu._core.stalls import OperatorWatcher
from lightning_hpu.emulator import counts
from tests.models import Regression, assert_same_weights, loader, mlp, train_in_plain_pytorch, trainer

pytestmark = pytest.mark.hpu

OPTIMIZERS = [
    partial(optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.1),
    partial(optim.Adam, weight_decay=0.1, amsgrad=True),
    partial(optim.RMSprop, centered=True),
    *(optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam, optim.Adagrad, optim.Adadelta),
]


class Scheduled(Regression):
    """Has a new learning rate in every step, and notes what each step costs."""

    def __init__(self, make_optimizer, depth=1):
        super().__init__(lambda: nn.Sequential(*(mlp() for _ in range(depth))), make_optimizer)
        self.readings = []

    def set_rate(self, batch_idx, optimizer):
        optimizer.param_groups[0]["lr"] = 0.02 / (batch_idx + 2)

    def on_train_batch_start(self, batch, batch_idx):
        self.set_rate(batch_idx, self.trainer.optimizers[0])
        self.readings.append(counts())

    def on_before_optimizer_step(self, optimizer):
        self.before_step = counts()

    def on_train_batch_end(self, *_):
        self.launches = (counts() - self.before_step).flushes


def test_each_stock_optimizer_under_a_schedule(lazy):
    for make in OPTIMIZERS:
        model, reference = Scheduled(make), Scheduled(make)
        trainer(gradient_clip_val=0.1).fit(model, loader())
        assert_same_weights(model, train_in_plain_pytorch(reference, clip=0.1, before_batch=reference.set_rate))
        spent = model.readings[5] - model.readings[2]
        assert (spent.compilations, spent.host_syncs) == (0, 0), make


def test_the_launches_of_a_step_do_not_grow_with_the_model_unless_the_user_says_so():
    def launches(depth, **options):
        model, made = (
            Scheduled(partial(optim.AdamW, **options), depth),
            trainer(gradient_clip_algorithm="value", gradient_clip_val=1),
        )
        made.fit(model, loader())
        assert made.optimizers[0].state_dict()["param_groups"][0]["foreach"] == options.get("foreach")
        return model.launches

    assert launches(1) == launches(4) < launches(1, foreach=False) < launches(4, foreach=False)


@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_clipping_equals_pytorchs(algorithm, lazy):
    class Model(Regression):
        def configure_gradient_clipping(self, optimizer, *args, **kwargs):
            copies = [nn.Parameter(p.detach().cpu()) for p in self.parameters()]
            for copy, parameter in zip(copies, self.parameters(), strict=True):
                copy.grad = parameter.grad.cpu()
            getattr(nn.utils, f"clip_grad_{algorithm}_")(copies, 0.05)
            with OperatorWatcher(lambda func, *_: used.add(func.overloadpacket.__name__)):
                super().configure_gradient_clipping(optimizer, *args, **kwargs)
            torch.testing.assert_close([p.grad.cpu() for p in self.parameters()], [copy.grad for copy in copies])

    used = set()
    trainer(gradient_clip_val=0.05, gradient_clip_algorithm=algorithm).fit(Model(), loader())
    assert {"norm": "_foreach_mul_", "value": "_foreach_clamp_max_"}[algorithm] in used


def test_numbers_passed_as_tensors_change_neither_types_nor_values(monkeypatch):
    def work(device):
        torch.manual_seed(0)
        shapes_and_types = ((3,), torch.float32), ((), torch.bfloat16), ((2, 2), torch.bfloat16), ((), torch.float32)
        x, y, z = ([(torch.rand(s) + 1).to(device, dtype) for s, dtype in shapes_and_types] for _ in "xyz")
        torch._foreach_addcdiv_(x, y, z, [0.5, 2, 2, -1])
        torch._foreach_add_(x, y, alpha=-0.25)
        torch._foreach_addcmul_(x, y, z)
        whole = torch._foreach_mul([torch.arange(3).to(device)], 2)
        return whole, torch._foreach_div(x, [1.0, 2, 4, 8]), torch._foreach_mul(x, 0.5)

    monkeypatch.setattr(foreach, "_TEMPORARY_BYTES", 13)
    torch.testing.assert_close(work("hpu"), work("cpu"), check_device=False)


@pytest.mark.parametrize(("precision", "tolerance"), [("32-true", 1e-5), ("bf16-mixed", 5e-3), ("16-mixed", 5e-4)])
def test_a_fused_optimizer_can_be_clipped(precision, tolerance):
    def make():
        return Regression(
            mlp, partial(optim.AdamW, lr=0.01, eps=0.01, fused=True)
        )  # this eps shows the gradient's scale

    model = make()
    trainer(precision=precision, gradient_clip_val=0.1).fit(model, loader())
    assert_same_weights(model, train_in_plain_pytorch(make(), clip=0.1), atol=tolerance)
