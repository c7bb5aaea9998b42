"""A hand-written loop under Fabric, and the same loop in plain PyTorch on the joined batches."""

import os
from contextlib import nullcontext

import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from torch import nn
from torch.nn import functional as F

from tests.models import batches, loader, mlp

FUSED_EPS = 5e-4  # the tolerance for fused AdamW, which adds its `eps` before the bias correction


def fabric(strategy="auto", **options):
    devices = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
    made = Fabric(accelerator="hpu", strategy=strategy, devices=devices, **options)
    made.launch()
    return made


def model_and_optimizer(make_net=mlp, seed=0):
    torch.manual_seed(seed)
    net = make_net()
    return net, torch.optim.AdamW(net.parameters(), lr=0.05, weight_decay=0.1)


def tied():
    net = mlp()
    net[-1].weight = net[0].weight
    return net


def train(fabric, model, optimizer, items=None, accumulate=1, **clipping):
    """Return the norms that clipping reported."""
    norms = []
    for index, (x, y) in enumerate(fabric.setup_dataloaders(loader(items), use_distributed_sampler=False), start=1):
        with fabric.no_backward_sync(model, enabled=index % accumulate != 0):
            fabric.backward(F.mse_loss(model(x), y) / accumulate)
        if index % accumulate == 0:
            if clipping:
                norms.append(fabric.clip_gradients(model, optimizer, **clipping))
            optimizer.step()
            optimizer.zero_grad()
    return [norm.item() for norm in norms if norm is not None]


def reference(ranks, make_net=mlp, accumulate=1, clip_val=None, max_norm=None, norm_type=2.0, autocast=None):
    net, optimizer = model_and_optimizer(make_net)
    norms = []
    for index, parts in enumerate(zip(*(batches(of_rank=rank) for rank in range(ranks)), strict=True), start=1):
        x, y = (torch.cat(tensors) for tensors in zip(*parts, strict=True))
        with torch.autocast("cpu", autocast) if autocast else nullcontext():
            output = net(x)
        (F.mse_loss(output.float(), y) / accumulate).backward()
        if index % accumulate == 0:
            if clip_val:
                nn.utils.clip_grad_value_(net.parameters(), clip_val)
            if max_norm:
                norms.append(nn.utils.clip_grad_norm_(net.parameters(), max_norm, norm_type).item())
            optimizer.step()
            optimizer.zero_grad()
    return net, norms


def weights(model):
    """Whole, on every rank."""
    state = model.state_dict()
    return {
        name: (value.full_tensor() if hasattr(value, "full_tensor") else value).cpu() for name, value in state.items()
    }


def assert_weights(model, expected, atol=1e-5):
    torch.testing.assert_close(weights(model), weights(expected), atol=atol, rtol=1e-4, check_dtype=False)
