import copy

import pytest
import torch
from diffusers.models.normalization import RMSNorm
from torch import nn
from transformers.models.cohere.modeling_cohere import CohereLayerNorm
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.t5.modeling_t5 import T5LayerNorm

from lightning_hpu._core import stalls
from lightning_hpu._core.compilation import CompiledRegions
from lightning_hpu._core.layers import rms_norm


@pytest.mark.hpu
def test_each_kind_gives_its_own_results_types_and_gradients(lazy):
    torch.manual_seed(0)
    plain = nn.RMSNorm(16), nn.RMSNorm(16, 0.1, elementwise_affine=False), RMSNorm(16, 1e-5), RMSNorm(16, 1e-5, False)
    for layer in (*plain, LlamaRMSNorm(16), GemmaRMSNorm(16, 0.01), T5LayerNorm(16)):
        for weight in layer.parameters():
            weight.data.normal_()
        for dtype, shape, tolerance in ((torch.float32, (3, 16), 1e-4), (torch.bfloat16, (2, 3, 16), 0.03)):
            x, on_card, names = (torch.randn(shape) / 20).to(dtype).requires_grad_(), copy.deepcopy(layer).to("hpu"), []
            with rms_norm.converted(on_card), stalls.OperatorWatcher(lambda op, *_, to=names: to.append(op.name())):
                actual = on_card(x.to("hpu")).cpu()
            assert "hpu::rms_norm" in names, layer
            torch.testing.assert_close(actual, layer(x), atol=tolerance, rtol=tolerance)
            ours = torch.autograd.grad(actual[..., 0].sum(), [x, *on_card.parameters()])
            theirs = torch.autograd.grad(layer(x)[..., 0].sum(), [x, *layer.parameters()])
            torch.testing.assert_close(ours, theirs, atol=10 * tolerance, rtol=tolerance, check_device=False)


@pytest.mark.hpu
def test_second_derivatives_and_transforms_take_the_plain_formula(lazy, recwarn):
    def penalty(net, x):
        (gradient,) = torch.autograd.grad(net(x.requires_grad_()).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), [x, *net.parameters()])

    torch.manual_seed(0)
    net, x = nn.Sequential(nn.Linear(8, 8), LlamaRMSNorm(8), nn.ReLU(inplace=True)), torch.randn(2, 3, 8)
    with rms_norm.converted(on_card := copy.deepcopy(net).to("hpu")):
        actual = penalty(on_card, x.to("hpu")), torch.func.grad(lambda x: on_card(x).sum())(x.to("hpu"))
    expected = penalty(net, x), torch.func.grad(lambda x: net(x).sum())(x)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4, check_device=False)
    with rms_norm.converted(nn.Linear(2, 2), required=False):
        assert not recwarn.list


@pytest.mark.hpu
def test_a_layer_that_computes_something_else_is_left_and_named():
    class CappedRMSNorm(LlamaRMSNorm):
        def forward(self, x):
            return super().forward(x.clamp(-20, 20))

    others = [CappedRMSNorm(8), nn.RMSNorm((2, 8)), RMSNorm(8, 1e-5, bias=True), CohereLayerNorm(8), nn.LayerNorm(8)]
    net = nn.Sequential(*others, nn.PReLU(8), nn.RMSNorm(8))
    with pytest.warns(match="1 layers.*1 CappedRMSNorm, 2 RMSNorm"), rms_norm.converted(net):
        assert ["forward" in vars(layer) for layer in net] == [False] * 6 + [True]


class Scaled(nn.Module):
    gain = 1.0

    def __init__(self):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(8)), 1e-6

    def normalised(self, x):
        return x * (x.square().mean(-1, keepdim=True) + self.eps).rsqrt()

    def forward(self, x):
        return self.normalised(x) * self.weight * self.gain * getattr(self, "boost", 1) * (1 if self.training else 3)


def fused_calls(net, x):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        net(x)
    return sum(event.name == "hpu::rms_norm" for event in profile.events())


@pytest.mark.hpu
def test_a_layer_follows_later_changes_of_its_settings(lazy, recwarn):
    net, x = nn.Sequential(nn.RMSNorm(8), Scaled(), GemmaRMSNorm(8)), torch.randn(4, 8)
    net[2].eps = 1.0  # or it would hide a change of scale
    on_card = copy.deepcopy(net).to("hpu")
    changes = (
        lambda model: (model[0], "eps", 2.0),
        lambda model: (model[1], "boost", 2.0),
        lambda model: (model[1], "training", False),
        lambda model: (Scaled, "gain", 2.0),
        lambda model: (Scaled, "normalised", lambda self, x: x),
        lambda model: (Scaled, "forward", lambda self, x: -x),
    )
    with rms_norm.converted(on_card):
        if not lazy:
            CompiledRegions(on_card)
        on_card(x.to("hpu"))
        for change in changes:
            with pytest.MonkeyPatch.context() as patch:
                for model in (net, on_card):
                    patch.setattr(*change(model), raising=False)
                torch.testing.assert_close(on_card(x.to("hpu")).cpu(), net(x), atol=1e-4, rtol=1e-4)
        assert lazy or fused_calls(on_card, x.to("hpu")) == 3
    assert not [str(warning.message) for warning in recwarn if str(warning.message).startswith("`")]


@pytest.mark.hpu
def test_layers_that_cannot_be_watched_are_left():
    class Counting(Scaled):
        def forward(self, x):
            self.last = x
            return super().forward(x)

    buffered = Scaled()
    buffered.register_buffer("boost", torch.ones(()))
    net = nn.Sequential(nn.RMSNorm(8), Scaled(), Counting(), buffered, nn.LazyLinear(8), nn.LazyBatchNorm1d())
    for required, count in ((True, 2), (False, 1)):
        with rms_norm.converted(net, required=required):
            assert ["forward" in vars(layer) for layer in net] == [True] * count + [False] * (6 - count)


@pytest.mark.hpu
def test_a_compiled_layer_has_a_second_derivative():
    def penalty(net, x):
        (gradient,) = torch.autograd.grad(net(x := x.requires_grad_() * 2).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), list(net.parameters()))

    torch.manual_seed(0)
    net, x = nn.Sequential(nn.Linear(8, 8), nn.RMSNorm(8)), torch.randn(2, 3, 8)
    with rms_norm.converted(on_card := copy.deepcopy(net).to("hpu")):
        CompiledRegions(on_card)
        actual = penalty(on_card, x.to("hpu"))
    torch.testing.assert_close(actual, penalty(net, x), atol=1e-4, rtol=1e-4, check_device=False)
