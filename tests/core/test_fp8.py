import copy
import logging
import math

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.fabric import Fabric
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import LightningModule, callbacks
from peft import LoraConfig, get_peft_model
from torch import nn

from lightning_hpu import GaudiConfig, HPUAccelerator, HPUPrecisionPlugin, SingleHPUStrategy, emulator
from lightning_hpu._core import bridge, stalls
from lightning_hpu._core.layers import fp8, linear
from lightning_hpu.fabric import SingleHPUStrategy as FabricStrategy
from tests import models
from tests.processes import fork_ranks
from tests.recipes.llm import tiny


class Llama(LightningModule):
    def __init__(self, lora=False, checkpointing=False):
        super().__init__()
        self.net = tiny.model(initializer_range=0.05, tie_word_embeddings=True).train()
        if checkpointing:
            self.net.gradient_checkpointing_enable({"use_reentrant": False})
        if lora:
            self.net = get_peft_model(self.net, LoraConfig(r=2, target_modules="all-linear"))

    def training_step(self, batch):
        mask = torch.full((8, 8), -1e9, device=self.device).triu(1)[None, None]
        logits = self.net(batch, attention_mask=mask, use_cache=False).logits
        return nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1).float(), batch[:, 1:].flatten())

    def configure_optimizers(self):
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], 0.1, momentum=0.5)


def text():
    return models.loader(list(torch.randint(24, (6, 4, 8), generator=torch.Generator().manual_seed(0))))


def change(model, **kind):
    return nn.utils.parameters_to_vector(model.parameters()) - nn.utils.parameters_to_vector(Llama(**kind).parameters())


def rounded(x, dtype, largest):
    step = x.abs().max() / largest
    return (x * (1 / step)).clamp(-largest, largest).to(dtype).float() * step


@pytest.mark.parametrize(("card", "largest", "gigabytes"), [("gaudi2", 240, 96), ("gaudi3", 448, 128)])
def test_a_layer_multiplies_rounded_operands_forward_and_backward(card, largest, gigabytes):
    def check():
        assert (HPUAccelerator.get_device_name(), torch.hpu.mem_get_info()[1]) == (card.upper(), gigabytes << 30)
        torch.manual_seed(0)
        net, x, grad = nn.Sequential(nn.Linear(7, 5), nn.Linear(5, 5)), torch.randn(3, 7), torch.randn(3, 5).bfloat16()
        weight, bias = net[0].weight.detach().clone(), net[0].bias.detach().bfloat16()
        on_card = x.to("hpu").requires_grad_()
        with fp8.converted(net.to("hpu"), ()), torch.autocast("hpu", torch.bfloat16):
            output = net[0](on_card)
        output.backward(grad.to("hpu"))
        x5, weight5, grad5 = (rounded(one.float(), fp8.E5M2, 57344) for one in (x, weight, grad))
        product = rounded(x, fp8.E4M3, largest) @ rounded(weight, fp8.E4M3, largest).T
        expected = (product + bias).bfloat16(), grad5 @ weight5, grad5.T @ x5, grad.float().sum(0)
        actual = output, on_card.grad, net[0].weight.grad, net[0].bias.grad
        torch.testing.assert_close(actual, expected, check_device=False)

    fork_ranks(check, env={"LIGHTNING_HPU_EMULATE_CARD": card})


@settings(derandomize=True, deadline=None)
@given(st.floats(width=32), st.sampled_from([240, 448, 57344]))
def test_scales_are_never_zero_infinite_or_nan(amax, largest):
    step = fp8.step_size(torch.tensor(amax).abs(), largest)
    assert torch.finfo().tiny < min(step, 1 / step) <= max(step, 1 / step) < math.inf


@pytest.mark.hpu
def test_zeros_stay_zeros_and_an_infinity_is_not_hidden():
    net = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2)).to("hpu")
    with fp8.converted(net, ()), torch.autocast("hpu", torch.bfloat16):
        assert not net[0](torch.zeros(1, 2, device="hpu")).any()
        assert net[0](torch.tensor([[1, math.inf]]).to("hpu")).isnan().all()


@pytest.mark.hpu
@pytest.mark.parametrize("kind", ["plain", "lora", "checkpointing", "graphs"])
def test_training_follows_float32_and_neither_waits_nor_compiles(kind, lazy):
    options, seen = {kind: True} if kind in ("lora", "checkpointing") else {}, []
    switches = {"use_hpu_graphs" if lazy else "torch_compile": kind == "graphs", "use_fused_rms_norm": True}
    counter = callbacks.LambdaCallback(on_train_batch_end=lambda *_: seen.append(emulator.counts()))
    strategy = SingleHPUStrategy(gaudi_config=GaudiConfig(**switches))
    models.trainer(strategy=strategy, precision="fp8", callbacks=counter).fit(model := Llama(**options), text())
    models.trainer("cpu").fit(reference := Llama(**options), text())
    expected = change(reference, **options)
    assert 0.015 < (change(model, **options) - expected).norm() / expected.norm() < 0.2  # bfloat16 is closer
    assert ((seen[-1] - seen[-3]).compilations, (seen[-1] - seen[-3]).host_syncs) == (0, 0)
    assert not any("forward" in vars(part) for part in model.modules())


@pytest.mark.hpu
def test_a_checkpoint_is_the_plain_models_and_resumes_exactly(lazy):
    models.trainer(precision="fp8", max_epochs=2).fit(unbroken := Llama(), text())
    (first := models.trainer(precision="fp8")).fit(Llama(), text())
    first.save_checkpoint("first.ckpt")
    models.trainer(precision="fp8", max_epochs=2).fit(resumed := Llama(), text(), ckpt_path="first.ckpt")
    assert torch.equal(change(resumed), change(unbroken))
    Llama().load_state_dict(torch.serialization.load("first.ckpt")["state_dict"])


@pytest.mark.hpu
def test_fabric_multiplies_in_fp8():
    fabric, names = Fabric(accelerator="hpu", precision="fp8"), []
    net = fabric.setup(models.mlp())
    with stalls.OperatorWatcher(lambda op, *_: names.append(op.name())):
        fabric.backward(net(torch.ones(2, 8, device="hpu", requires_grad=True)).sum())
    assert names.count("hpu::fp8_gemm_v2") == 3


@pytest.mark.hpu
@pytest.mark.parametrize("is_recorded", [False, True], ids=["plain", "graphs"])
def test_a_layer_stays_in_float32_where_the_model_turns_autocast_off(is_recorded, lazy):
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.head = nn.Linear(8, 8), nn.Linear(8, 8)

        def forward(self, x):
            with torch.autocast(x.device.type, enabled=False):
                exact = self.layer(x.float())
            return exact, self.layer(x)

    switches = GaudiConfig(**{"use_hpu_graphs" if lazy else "torch_compile": is_recorded})
    fabric = Fabric(strategy=FabricStrategy(gaudi_config=switches), precision="fp8")
    reference = Twice()
    net = fabric.setup(copy.deepcopy(reference))
    for x, _ in models.batches(3):
        x = x.bfloat16().float()  # Fabric rounds the inputs
        (exact, short), (expected, _) = net(fabric.to_device(x)), reference(x)
        pairs = (exact, net), (expected, reference)
        results = [(y, torch.autograd.grad(y.square().sum(), model.layer.weight)) for y, model in pairs]
        torch.testing.assert_close(*results, check_device=False)
        assert 0.01 < (short.cpu() - expected).norm() / expected.norm() < 0.1  # bfloat16 is closer


def test_one_line_says_what_stays_wide(caplog):
    with caplog.at_level(logging.INFO):
        chosen = linear.choose(Llama(lora=True), ["layers.0"])
    assert all(name.endswith("base_layer") and ".layers.1." in name for name in chosen)
    assert "7 of 43" in caplog.text
    assert "21 (named in `keep_wide`), 14 (LoRA adapters), net.base_model.model.lm_head (output head)" in caplog.text


def test_nine_tenths_of_a_large_llamas_products_are_converted():
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig())  # Llama 2 7B
    total = sum(part.weight.numel() for part in model.modules() if isinstance(part, nn.Linear))
    assert sum(layer.weight.numel() for layer in linear.choose(model).values()) > 0.9 * total


def test_another_device_is_refused():
    for build in (lambda: models.trainer("cpu", precision="fp8"), lambda: Fabric(accelerator="cpu", precision="fp8")):
        with pytest.raises(MisconfigurationException, match="Gaudi 2"):
            build()


@pytest.mark.hpu
def test_a_wrong_name_and_a_card_without_fp8_are_refused(monkeypatch):
    with pytest.raises(MisconfigurationException, match="names no layer"):
        models.trainer(plugins=HPUPrecisionPlugin("fp8", keep_wide=["layer.0"])).fit(Llama(), text())
    monkeypatch.setattr(bridge.hpu(), "get_device_name", lambda: "GAUDI")
    with pytest.raises(MisconfigurationException, match="First-generation"):
        models.trainer(precision="fp8").fit(Llama(), text())
