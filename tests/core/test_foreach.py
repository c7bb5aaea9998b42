"""Stock optimizers and clipping launch few operators, compile nothing after their first steps, and stay exact."""

import os
from functools import partial

import pytest
import torch
from torch import nn, optim

import lightning_hpu
from lightning_hpu._core import torch_internals
from lightning_hpu._core.kernels import foreach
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
            before = counts()
            super().configure_gradient_clipping(optimizer, *args, **kwargs)
            launches.append((counts() - before).flushes)
            torch.testing.assert_close([p.grad.cpu() for p in self.parameters()], [copy.grad for copy in copies])

    launches = []
    trainer(gradient_clip_val=0.05, gradient_clip_algorithm=algorithm).fit(Model(), loader())
    assert max(launches[1:]) <= 2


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


def test_a_float32_average_of_bfloat16_weights_is_not_rounded(lazy):
    def averages(device):
        torch.manual_seed(0)
        weights = [torch.randn(64).bfloat16().to(device)]
        first, second = [torch.zeros(64, device=device)], [torch.zeros(64, device=device)]
        torch._foreach_add_(first, weights, alpha=0.1)
        torch._foreach_addcmul_(second, weights, weights, value=0.1)
        return first, second

    torch.testing.assert_close(averages("hpu"), averages("cpu"), check_device=False, rtol=1e-6, atol=0)


@pytest.mark.parametrize("mode", ["eager", "lazy", "compiled"])
@pytest.mark.hpu(cards=0)
def test_every_replaced_operator_gives_the_cpus_result(mode):
    """On long lists of mixed types with NaN and infinities, forward and backward."""
    os.environ["PT_HPU_LAZY_MODE"] = str(int(mode == "lazy"))
    lightning_hpu.emulate()
    operators = torch_internals.card_operators("aten::_foreach_")
    with_numbers = {f"aten::_foreach_{name}" for name, _ in foreach._fixes_for_numbers()}
    assert with_numbers < {op.name() for op in operators}

    def work(op, device, types):
        torch.manual_seed(0)
        special, count = torch.tensor([torch.nan, torch.inf, -torch.inf, 0]), 2 if mode == "compiled" else 19
        lists = (
            [torch.cat([torch.rand(20) + 0.5, special.roll(shift)]).to(device, dtype) for _ in range(count)]
            for shift, dtype in enumerate(types)
        )
        makers = {
            "List[Tensor]": lambda: [x.requires_grad_() for x in next(lists)],
            "List[number]": lambda: [0.3 * (i + 1) for i in range(count)],
            "number": lambda: 0.3,
            "Tensor": lambda: torch.tensor(0.3).to(device),
        }
        arguments = {one: makers[str(one.type)]() for one in op._schema.arguments}
        args = [value for one, value in arguments.items() if not one.kwarg_only]
        kwargs = {one.name: value for one, value in arguments.items() if one.kwarg_only}
        leaves = [x for value in args if isinstance(value, list) for x in value if isinstance(x, torch.Tensor)]

        def call():
            given = [[x.clone() for x in args[0]], *args[1:]] if op._schema.is_mutable else args
            return op(*given, **kwargs) or given[0]

        if mode == "compiled" and device == "hpu":
            torch.compiler.reset()
            call = torch.compile(call, backend="hpu_backend")
        results = call()
        if not any(name in op.name() for name in ("maximum_", "minimum_", "zero")):  # they have no derivative
            torch.autograd.backward([x[:20].sum() for x in results])
        return results, [x.grad if x.grad is None else x.grad[:20] for x in leaves]

    wide, short = torch.float32, torch.bfloat16
    for op in operators:
        if mode != "eager" and op.name() not in with_numbers:
            continue
        for types in [(wide,) * 3, (wide, short, short), (short,) * 3][: 1 if mode == "compiled" else 3]:
            if "lerp" in op.name() and len(set(types)) > 1:
                continue  # the CPU refuses that
            tolerance = {"rtol": 0.02, "atol": 0.01} if types[0] == short else {}
            expected, actual = work(op, "cpu", types), work(op, "hpu", types)
            assert_close = partial(torch.testing.assert_close, check_device=False, equal_nan=True, **tolerance)
            assert_close(actual, expected, msg=lambda message, op=op, types=types: f"{op} of {types}: {message}")


def test_a_long_list_goes_in_pieces_and_compiles_once():
    tensors = [torch.ones(3).to("hpu") for _ in range(100)]
    costs = []
    for factor in (2.0, 3.0):
        before = counts()
        torch._foreach_mul_(tensors, factor)
        torch._foreach_lerp_(tensors, torch._foreach_neg(tensors), 1 / factor**2)
        costs.append(counts() - before)
    assert (costs[1].compilations, costs[1].flushes) == (0, 2 + 13 + 13 + 25)
    torch.testing.assert_close(torch.stack(tensors).cpu(), torch.full((100, 3), 7 / 3))


@pytest.mark.parametrize(("precision", "tolerance"), [("32-true", 1e-5), ("bf16-mixed", 5e-3), ("16-mixed", 5e-4)])
def test_a_fused_optimizer_can_be_clipped(precision, tolerance):
    def make():
        return Regression(
            mlp, partial(optim.AdamW, lr=0.01, eps=0.01, fused=True)
        )  # this eps shows the gradient's scale

    model = make()
    trainer(precision=precision, gradient_clip_val=0.1).fit(model, loader())
    assert_same_weights(model, train_in_plain_pytorch(make(), clip=0.1), atol=tolerance)
