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
