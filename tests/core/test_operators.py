"""With the fixes, operators that a card refuses or gets wrong give what the CPU gives."""

import importlib
import math
import os
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.fabric.utilities.exceptions import MisconfigurationException
from torch.nn import functional as F

import lightning_hpu
from lightning_hpu._core import bridge
from lightning_hpu.emulator import counts
from tests.processes import BARE, fork_ranks

pytestmark = pytest.mark.hpu

quickly = settings(max_examples=80, derandomize=True, database=None, deadline=None)
LARGEST = torch.finfo(torch.float32).max
SPECIAL = [-math.inf, math.inf, math.nan, -LARGEST, LARGEST, -1.0, 0.0, 2.0]


def assert_as_on_cpu(work, *inputs, on_card=None):
    actual = (on_card or work)(*(x.to("hpu") for x in inputs))
    torch.testing.assert_close(actual, work(*inputs), rtol=0, atol=0, equal_nan=True, check_device=False)


def every_fault(whole, index, x):
    picked = whole.gather(1, index), whole.take_along_dim(index, 1), whole.take_along_dim(index[0])
    return *picked, *x.sort(), *x.topk(3), x.argsort(), x.log().amax(1), x.log().maximum(x), x.bfloat16().argmax(0)


EVERY_FAULTS_INPUTS = (
    torch.arange(6).view(2, 3),
    torch.tensor([[2, 0], [1, 1]]),
    torch.tensor([[-math.inf, 1, math.inf], [-math.inf, 3, 2]]),
)


@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_the_fixes_hold_in_every_mode_without_a_wait(context, lazy):
    with context():
        assert_as_on_cpu(every_fault, *EVERY_FAULTS_INPUTS)
        if not lazy:
            compiled = torch.compile(every_fault, backend="hpu_backend", fullgraph=True)
            assert_as_on_cpu(every_fault, *EVERY_FAULTS_INPUTS, on_card=compiled)
        before = counts()
        every_fault(*(x.to("hpu") for x in EVERY_FAULTS_INPUTS))
    assert (counts() - before).host_syncs == 0


@pytest.mark.hpu(env=BARE)
def test_without_them_the_card_is_bare_also_when_compiling():
    whole, index, _ = (x.to("hpu") for x in EVERY_FAULTS_INPUTS)
    for gather in (torch.gather, torch.compile(lambda *given: torch.gather(*given), backend="hpu_backend")):
        with pytest.raises(RuntimeError, match="synStatus 26"):
            gather(whole, 1, index)


def test_int64_gather_of_any_shape(lazy):
    @quickly
    @given(st.lists(st.integers(1, 3), max_size=4), st.data())
    def check(shape, data):
        dim = data.draw(st.integers(-max(len(shape), 1), max(len(shape), 1) - 1))
        sizes = [data.draw(st.integers(0, 5 if i == dim % len(shape) else n)) for i, n in enumerate(shape)]
        whole = torch.randint(2**31, shape[::-1]).permute(list(range(len(shape)))[::-1])
        assert_as_on_cpu(lambda x, index: x.gather(dim, index), whole, torch.randint(shape[dim] if shape else 1, sizes))

    torch.manual_seed(0)
    check()


@pytest.mark.parametrize("index", [[[3]], [[-1]], [0], [[0], [0], [0]]])
def test_a_bad_index_is_still_refused(index):
    with pytest.raises((RuntimeError, IndexError)):
        torch.arange(6, device="hpu").view(2, 3).gather(1, torch.tensor(index).to("hpu"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_any_mix_of_infinities_and_nan(dtype):
    @quickly
    @given(st.lists(st.sampled_from(SPECIAL), min_size=8, max_size=8), st.sampled_from([0, 1, -1]), st.booleans())
    def check(numbers, dim, largest):
        x = torch.tensor(numbers).view(2, 4).to(dtype)

        def in_order(x):
            """Equal numbers may come in any order, so the indices are compared through what they pick."""
            everything, best = x.sort(dim, largest), x.topk(2, dim, largest)
            picked = [(values, x.gather(dim, indices)) for values, indices in (everything, best)]
            return picked, everything.indices.sort(dim).values, tuple(x.sort(stable=True))

        assert_as_on_cpu(in_order, x)
        assert_as_on_cpu(lambda x: [x.max(), x.min(), x.amax(dim), x.amin(dim), *x.max(dim), *x.min(dim, True)], x)
        assert_as_on_cpu(lambda x: [x.maximum(x.flip(0)), x.minimum(torch.tensor(1.0)), x.norm(math.inf)], x)
        assert_as_on_cpu(lambda x: [torch.linalg.vector_norm(x, math.inf, dim), F.max_pool2d(x[None], 2)], x)
        assert_as_on_cpu(lambda x: [x.argmax(dim), x.argmin(), *x.median(dim)[:1], *x.aminmax(dim=dim)], x)

    check()


def test_gradients_and_out_arguments():
    def gradient(x):
        x = x.requires_grad_()
        parts = x.sort().values * x, x.topk(2).values, x.amax(0), x.max(1).values, x.maximum(x.flip(0)), x.min()
        return torch.autograd.grad(sum(part.sum() for part in (*parts, F.max_pool2d(x[None], 2))), x)

    def into_given(whole, index, x):
        picked, pair = whole.new_empty(0), (x.new_empty(0), whole.new_empty(0))
        torch.gather(whole, 1, index, out=picked)
        torch.topk(x, 3, out=pair)
        return picked, pair

    assert_as_on_cpu(gradient, torch.tensor([[3.0, 1, 2, 8], [5, 7, 4, 6]]))
    assert_as_on_cpu(into_given, *EVERY_FAULTS_INPUTS)


@pytest.mark.hpu(env={"PT_HPU_AUTOLOAD": "0"}, lazy=True)
def test_they_come_with_the_bridge_whoever_imports_it():
    assert "habana_frameworks.torch" not in sys.modules
    importlib.import_module("habana_frameworks.torch.core")
    assert_as_on_cpu(every_fault, *EVERY_FAULTS_INPUTS)


@pytest.mark.hpu(cards=0)
def test_a_bad_value_of_the_variable_is_refused():
    os.environ["LIGHTNING_HPU_FIXES"] = "off"
    with pytest.raises(MisconfigurationException, match=r"LIGHTNING_HPU_FIXES is 0 .* 'off'"):
        lightning_hpu.emulate(1)


@pytest.mark.hpu(cards=0)
def test_cpu_tensors_never_notice():
    def operators():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            every_fault(*EVERY_FAULTS_INPUTS)
        return [event.name for event in profile.events()]

    assert fork_ranks(operators) == fork_ranks(operators, cards=0)


@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode])
def test_each_spelling_of_a_norm_is_as_on_the_cpu(context, lazy):
    def norms(x):
        whole = x.norm(), x.norm(2), x.norm(1), x.norm(2, dtype=torch.float32)
        return *whole, x.norm(dim=1), x.norm(math.inf, 0, True), x.log().norm(math.inf, 1)

    x = torch.tensor([[3.0, -4.0], [0.0, 12.0]])
    with context():
        assert_as_on_cpu(norms, x)
        if not lazy:
            assert_as_on_cpu(norms, x, on_card=torch.compile(norms, backend="hpu_backend", fullgraph=True))


@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode])
def test_histc_counts_integers_on_the_card_without_a_wait(context, lazy):
    def counted(x):
        return x.histc(8, 0, 7), x.histc(8, 0, 8), x.histc(3, -2.0, 5.0), x[:0].histc(2, 0, 1), x.histc(64, 0, 2**26)

    experts = torch.tensor([0, 7, 7, 8, -1, 3, 2, 2, 5, 2**20 - 1, 2**20, 2**26])
    ways = [counted] if lazy else [counted, torch.compile(counted, backend="hpu_backend", fullgraph=True)]
    for way in ways:
        for dtype in (torch.int32, torch.int64, torch.float32):
            on_card, before = experts.to("hpu", dtype), counts()
            with context():
                actual = way(on_card)
            assert (counts() - before).host_syncs == 0
            expected = [one.to(dtype) for one in counted(experts.double())]
            torch.testing.assert_close(list(actual), expected, rtol=0, atol=0, check_device=False)
    assert experts[:9].to("hpu").histc(4).tolist() == experts[:9].double().histc(4).tolist()
    assert not bridge.cpu_fallbacks()


def test_gelu_is_exact_at_no_cost(lazy):
    x = torch.linspace(-4, 4, 81, requires_grad=True)
    on_card, before = x.detach().to("hpu").requires_grad_(), counts()
    actual = F.gelu(on_card)
    assert (counts() - before).flushes == (0 if lazy else 1)
    torch.testing.assert_close(actual.cpu(), F.gelu(x))
    slopes = torch.autograd.grad([actual.sum(), F.gelu(x).sum()], [on_card, x])
    torch.testing.assert_close(slopes[0].cpu(), slopes[1])


@pytest.mark.hpu(env={"PT_HPU_FORCE_TANH_FOR_GELU": "1"})
def test_the_users_own_choice_of_gelu_stands():
    x = torch.linspace(-4, 4, 81)
    assert_as_on_cpu(lambda x: F.gelu(x, approximate="tanh"), x, on_card=F.gelu)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64])
def test_a_cpu_scalar_can_be_a_bound_in_every_step(dtype):
    bound, x = torch.tensor(1, dtype=dtype), torch.tensor([0.0, 2.0, math.nan], device="hpu", requires_grad=True)
    for _ in range(2):
        if dtype != torch.float32:
            x * bound  # once the bridge has marked it, PyTorch hands these types on as numbers
        results = torch.stack([x.maximum(bound), torch.maximum(bound, x), x.clamp(min=bound)])
        results.sum().backward()
        assert results.nan_to_num(-1).tolist() == [[1, 2, -1]] * 3


@pytest.mark.hpu(lazy=True)
def test_assigning_one_value_by_a_mask_makes_no_one_wait():
    x, before = torch.arange(6.0, device="hpu").view(2, 3), counts()
    x[:, x[0] > 0] = x[1, 2].clone()
    assert ((counts() - before).host_syncs, x.tolist()) == (0, [[0, 5, 5], [3, 5, 5]])


def test_the_gradients_of_fixed_operators_can_be_transformed():
    def slopes(x):
        return torch.func.vmap(torch.func.grad(lambda row: row.amax() * row.clamp(min=0).sort().values[1]))(x)

    assert_as_on_cpu(slopes, torch.tensor([[1.0, 2, 3], [4, math.nan, 5]]))


def test_instance_norm_can_be_traced_in_training():
    layer, x = torch.nn.InstanceNorm1d(4, affine=True), torch.randn(2, 4, 5)
    expected, compiled = layer(x), torch.compile(layer, backend="eager", fullgraph=True)
    layer.to("hpu")
    torch.testing.assert_close(compiled(x.to("hpu")).cpu(), expected)
