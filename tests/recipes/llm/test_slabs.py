import pytest
import torch
from torch import nn

from lightning_hpu_recipes.llm.slabs import SlabLinears


@pytest.mark.parametrize("threads", [1, 2, 6, 7])
@pytest.mark.parametrize("shape", [(1, 1), (3, 1), (2, 5), (4, 9), (0, 1)])
@pytest.mark.parametrize(("height", "bias"), [(48, True), (48, False), (37, True)])
def test_any_layer_gives_its_own_result(threads, shape, height, bias, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    layer, x = nn.Linear(10, height, bias), torch.randn(*shape, 20)[..., ::2]
    with torch.no_grad(), SlabLinears(layer).applied():
        output = layer(x)
    assert "forward" not in vars(layer)
    assert output.is_contiguous()
    torch.testing.assert_close(output, layer(x))


def test_only_a_few_rows_in_float32_go_in_slabs(monkeypatch):
    products, stock = [], torch.bmm
    monkeypatch.setattr(torch, "bmm", lambda a, b: products.append(tuple(a.shape)) or stock(a, b))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    layer = nn.Linear(10, 48)
    slabs = SlabLinears(layer)
    with slabs.applied():
        layer(torch.ones(32, 10)), layer(torch.ones(33, 10))
    with torch.autocast("cpu"), slabs.applied():
        layer(torch.ones(1, 10))
    with slabs.applied():
        layer.bfloat16()(torch.ones(1, 10, dtype=torch.bfloat16))
    assert products == [(8, 6, 10)]
