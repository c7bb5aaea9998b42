"""A linear layer returns a view for a batch of sequences, and scripts change such outputs in place."""

import pytest
import torch
from torch import nn

from tests.fabric import loops


@pytest.mark.hpu(ranks=2)
@pytest.mark.filterwarnings("error:.*returned a view tensor")
def test_fsdp_trains_units_whose_outputs_are_changed_in_place():
    def train(net, backward, device):
        optimizer, generator = torch.optim.SGD(net.parameters(), 0.5), torch.Generator().manual_seed(0)
        for _ in range(3):
            logits = net(torch.randn(2, 3, 4, generator=generator).to(device))
            logits /= 2
            backward(logits.square().mean())
            optimizer.step()
            optimizer.zero_grad()
        return net

    run = loops.fabric("hpu_fsdp")
    for make_net in (
        lambda: nn.Sequential(nn.Linear(4, 4)),  # in the outermost unit
        lambda: nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Linear(4, 4)),  # in units of their own
    ):
        sharded = train(run.setup(loops.model_and_optimizer(make_net)[0]), run.backward, run.device)
        loops.assert_weights(sharded, train(loops.model_and_optimizer(make_net)[0], torch.Tensor.backward, "cpu"))
