"""What Transformers, DeepSpeed and tensor parallelism ask of the card."""

import pytest
import torch
import torch.distributed as dist
from torch.nn import functional as F

from lightning_hpu.emulator import counts


@pytest.mark.hpu
def test_attention_compiles_and_trains_its_mask():
    def gradients(attend, device):
        torch.manual_seed(0)
        inputs = [torch.randn(2, 4, 4, 4).transpose(1, 2).to(device).requires_grad_() for _ in range(4)]
        return torch.autograd.grad(attend(*inputs).square().sum(), inputs)

    expected = gradients(F.scaled_dot_product_attention, "cpu")
    compiled = torch.compile(lambda *inputs: F.scaled_dot_product_attention(*inputs), backend="hpu_backend")
    for attend in (F.scaled_dot_product_attention, compiled):
        torch.testing.assert_close(gradients(attend, "hpu"), expected, check_device=False)
    with torch.inference_mode():
        x = torch.randn(1, 2, 4, 4)
        actual = F.scaled_dot_product_attention(*[x.to("hpu")] * 3, is_causal=True)
    torch.testing.assert_close(actual.cpu(), F.scaled_dot_product_attention(x, x, x, is_causal=True))


@pytest.mark.hpu(ranks=2, lazy=True, env={"PT_HPU_ENABLE_LAZY_COLLECTIVES": "true"})
def test_lazy_collectives_are_replayed_with_their_graph():
    dist.init_process_group("hccl")
    x, graph = torch.zeros(2, device="hpu"), torch.hpu.HPUGraph()
    with torch.hpu.graph(graph):
        share = x * (dist.get_rank() + 1)
        dist.all_reduce(share)
        result = share + 1
    before = counts()
    for value in (1.0, 5.0):
        x.fill_(value)
        graph.replay()
        assert result.tolist() == [3 * value + 1] * 2
    assert (counts() - before).collectives == 2
