"""What FSDP makes of a model from the meta device, and of a policy that names only the whole model."""

import math

import pytest
import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from torch import nn
from transformers import AutoModelForCausalLM, BertConfig, GPT2Config, LlamaConfig

from lightning_hpu.fabric import HPUFSDPStrategy
from lightning_hpu.pytorch.strategies import HPUFSDPStrategy as TrainerStrategy
from tests.fabric import loops
from tests.models import loader, mlp, train_in_plain_pytorch
from tests.pytorch.sharding.models import Block, Model, assert_weights, run, sgd


def tensors(module):
    found = dict(module.named_parameters()) | dict(module.named_buffers())
    return {name: (t.full_tensor() if hasattr(t, "full_tensor") else t).detach().cpu() for name, t in found.items()}


def from_meta(make, **options):
    fabric = loops.fabric(HPUFSDPStrategy(**options))
    with fabric.init_module(empty_init=True):
        model = make()
    torch.manual_seed(0)
    fabric.setup_module(model)
    return model


def on_the_host(make):
    torch.manual_seed(0)
    return make()


class Table(nn.Module):
    def __init__(self, values, fill):
        super().__init__()
        self.layer, self.fill = nn.Linear(2, 2), fill
        self.register_buffer("table", torch.tensor(values), persistent=False)

    def reset_parameters(self):
        self.fill(self)


class Parent(nn.Module):
    """It has no tensor of its own, and changes those of several units."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block(5) for _ in range(3))
        self.embedding, self.head = nn.Embedding(5, 8, padding_idx=0), nn.Linear(8, 5)
        self.head.weight = self.embedding.weight
        self.attention, self.norm = nn.MultiheadAttention(8, 2), nn.BatchNorm1d(8)
        self.reset_parameters()

    def reset_parameters(self):
        for depth, block in enumerate(self.blocks):
            block.up.weight.data.mul_(0.5**depth)
            nn.init.constant_(block.down.bias[:2], depth)


@pytest.mark.hpu(ranks=2)
def test_a_model_gets_the_values_that_its_constructor_gives():
    actual, expected = tensors(from_meta(Parent)), tensors(on_the_host(Parent))
    drawn_later = ["attention.in_proj_weight", "attention.out_proj.weight", "head.bias"]
    assert all(actual.pop(name).std() > 0.3 * expected.pop(name).std() for name in drawn_later)
    torch.testing.assert_close(actual, expected)

    def partly_loaded():
        model = Parent()
        model.blocks[2].to_empty(device="cpu").load_state_dict(loaded)
        return model

    loaded = on_the_host(lambda: Block(5)).state_dict()
    torch.testing.assert_close(tensors(from_meta(partly_loaded).blocks[2]), dict(loaded))

    for values in ([0.0, math.nan], [0, 1], [False, True]):  # a blank stand-in has these too
        for fill in (lambda m, v=values: m.table.copy_(torch.tensor(v)), lambda m, v=values: assign(m, v)):
            table = from_meta(lambda v=values, f=fill: Table(v, f)).table
            torch.testing.assert_close(table.cpu(), torch.tensor(values), equal_nan=True)
    drawn = from_meta(lambda: Table([True] * 64, lambda module: module.table.bernoulli_())).table
    assert 16 < drawn.sum() < 48


def assign(module, values):
    module.table = torch.tensor(values)


@pytest.mark.hpu
def test_a_tensor_that_nothing_fills_is_refused_by_name():
    for values in ([1.0, 2.0], [1, 2], [True, True]):
        for fill in (lambda _: None, lambda module: module.table[:1].fill_(1), lambda m: m.table.mul_(m.table)):
            with pytest.raises(MisconfigurationException, match=r"whole of `1\.table` of Table\. Fill"):
                from_meta(lambda v=values, f=fill: nn.Sequential(nn.Linear(2, 2), Table(v, f)))
    with pytest.raises(MisconfigurationException, match="whole of `0` of ParameterList"):
        from_meta(lambda: nn.ParameterList([torch.ones(2)]))

    class Copying(Parent):
        def reset_parameters(self):
            self.blocks[1].up.weight.data.copy_(self.blocks[0].up.weight)

    with pytest.raises(MisconfigurationException, match=r"Copying was built on the meta device.*by itself"):
        from_meta(Copying)


@pytest.mark.hpu
def test_a_transformers_model_is_filled_by_its_own_initialiser():
    sizes = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "pad_token_id": 1}
    wide = sizes | {"intermediate_size": 32}
    for config in (LlamaConfig(**wide), GPT2Config(**sizes), BertConfig(**wide, is_decoder=True)):

        def make(config=config):
            return AutoModelForCausalLM.from_config(config)

        actual, expected = tensors(from_meta(make)), tensors(on_the_host(make))
        assert actual.keys() == expected.keys()
        for name, values in expected.items():
            if name.endswith("weight") and values.dim() == 2:
                assert actual[name].std().item() == pytest.approx(values.std().item(), rel=0.3), name
                assert torch.equal(actual[name] == 0, values == 0), name
            else:
                torch.testing.assert_close(actual[name], values, msg=name)


@pytest.mark.hpu(ranks=2)
def test_a_policy_may_name_only_the_whole_model():
    fabric = loops.fabric(
        HPUFSDPStrategy(auto_wrap_policy={nn.Sequential}, activation_checkpointing_policy={nn.Sequential})
    )
    net, optimizer = loops.model_and_optimizer(mlp)
    calls = []
    net[0].register_forward_pre_hook(lambda *_: calls.append(1))
    model, optimizer = fabric.setup(net, optimizer)
    assert not any(isinstance(part, torch.distributed.fsdp.FSDPModule) for part in net.modules())
    assert net[0].weight.to_local().shape == (4, 8)
    loops.train(fabric, model, optimizer)
    loops.assert_weights(model, loops.reference(2)[0])
    assert len(calls) == 2 * 6

    runner = run(
        TrainerStrategy(auto_wrap_policy={Model}, activation_checkpointing={Model}), "fit", Model(sgd), loader()
    )
    assert_weights(runner, train_in_plain_pytorch(Model(sgd), 2))
