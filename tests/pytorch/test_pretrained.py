"""A model from `from_pretrained` works wherever it is loaded, with `train()` and `eval()` at any time."""

import os
import pickle

import lightning as L
import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

import lightning_hpu
from tests.models import loader, trainer

TOKENS = torch.arange(16).reshape(2, 8)
WHERE = ("__init__", "setup", "configure_model")


@pytest.fixture(autouse=True)
def tiny(own_folder, monkeypatch):
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=16, **sizes)).save_pretrained("tiny")


def load():
    return AutoModelForCausalLM.from_pretrained("tiny")


def loss_of(model, tokens):
    return model(tokens, labels=tokens).loss


def loss_after_two_steps():
    model = load()
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for _ in range(2):
        loss_of(model, TOKENS).backward()
        optimizer.step()
        optimizer.zero_grad()
    return pytest.approx(loss_of(model, TOKENS).item(), abs=1e-4)


class Tuned(L.LightningModule):
    def __init__(self, where):
        super().__init__()
        self.where = where
        self.load_in("__init__")

    def load_in(self, hook):
        if hook == self.where:
            self.model = load().train()

    def setup(self, stage):
        self.load_in("setup")

    def configure_model(self):
        self.load_in("configure_model")

    def training_step(self, batch):
        return loss_of(self.model, batch)

    def validation_step(self, batch):
        self.log("val_loss", loss_of(self.model, batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.5)


def validation_loss(module, strategy):
    made = trainer(strategy=strategy, num_sanity_val_steps=1)
    made.fit(module, loader([TOKENS] * 2), loader([TOKENS]))
    return made.callback_metrics["val_loss"].item()


@pytest.mark.hpu(ranks=2)
def test_it_trains_and_validates_under_every_strategy(lazy):
    expected = loss_after_two_steps()
    for strategy in ("hpu_fast_ddp", "hpu_ddp", "hpu_deepspeed_stage_3", *["hpu_fsdp"] * (not lazy)):
        for where in WHERE:
            assert validation_loss(Tuned(where), strategy) == expected, (strategy, where)


@pytest.mark.hpu(ranks=2)
def test_it_trains_and_validates_under_fabric(lazy):
    expected = loss_after_two_steps()
    for strategy in ("hpu_fast_ddp", "hpu_ddp", *["hpu_fsdp"] * (not lazy)):
        fabric = L.Fabric(accelerator="hpu", devices=2, strategy=strategy)
        fabric.launch()
        with fabric.init_module():
            model = load()
        model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 0.5))
        tokens = fabric.to_device(TOKENS)
        for _ in range(2):
            fabric.backward(loss_of(model.train(), tokens))
            optimizer.step()
            optimizer.zero_grad()
        assert loss_of(model.eval(), tokens).item() == expected, strategy


@pytest.mark.hpu(cards=0)
def test_models_from_before_the_bridge_and_outside_the_module_change_their_mode(lazy):
    early, teacher, pickled = Tuned("__init__"), load(), pickle.dumps(Tuned("__init__"))
    adapted = peft.get_peft_model(load(), peft.LoraConfig(r=1, target_modules=["q_proj"]))
    before, after = loss_of(teacher, TOKENS).item(), loss_after_two_steps()
    assert "USE_HUB_KERNELS" not in os.environ  # a process without the bridge is left alone

    lightning_hpu.emulate()
    for module in (early, pickle.loads(pickled)):
        assert validation_loss(module, "hpu_single") == after
    for model in (teacher, adapted, load()):
        model.to("hpu").train().eval()
        assert loss_of(model, TOKENS.to("hpu")).item() == pytest.approx(before, abs=1e-4)
