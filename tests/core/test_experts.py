"""Mixtures of experts on a card give what Transformers gives on the CPU, at the cost of the chosen experts."""

import copy
import importlib
import logging
import pickle
import warnings
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from lightning.pytorch import LightningModule
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode
from transformers import CONFIG_MAPPING, AutoModelForCausalLM
from transformers.activations import ACT2FN

from benchmarks.experts import cost
from lightning_hpu import GaudiConfig, HPUFSDPStrategy, emulator
from lightning_hpu._core import compile_backend, stalls
from lightning_hpu._core.graphs import GraphCache
from lightning_hpu._core.layers import experts, experts_kernel
from lightning_hpu.utilities import gather_state_dict
from tests.models import rank, trainer
from tests.tiny_configs import tiny_config

KERNEL, BACKWARD = (f"hpu::mixture_of_experts_recomp_{name}.fused_weights" for name in ("fwd", "bwd"))
# Whether the kernel computes what their experts do.
KINDS = {"mixtral": True, "qwen3_moe": True, "deepseek_v3": True, "gpt_oss": False}
# With biases and interleaved gates, without a gate, and with a norm for each expert.
UNUSUAL = {"mixtral": "MixtralExperts", "gpt_oss": "GptOssExperts", "ergo": "ErgoExperts"}


def language_model(kind, **changes):
    torch.manual_seed(0)
    config = tiny_config(kind, {"initializer_range": 0.2, "num_hidden_layers": 2}, **changes)
    return AutoModelForCausalLM.from_config(config, experts_implementation="eager", dtype=torch.float32)


def layer_of(kind, **changes):
    model = language_model(kind, **changes)
    return next(part for part in model.modules() if hasattr(part, "is_transposed"))


def routed(layer, tokens=6, dtype=torch.float32):
    shares, table = torch.randn(tokens, len(layer.down_proj)).softmax(1).topk(2)
    return torch.randn(tokens, 32, dtype=dtype), table, shares


def with_gradients(layer, x, table, shares, function=None):
    device = layer.down_proj.device
    x, shares = (tensor.detach().to(device).requires_grad_() for tensor in (x, shares))
    output = (function or layer)(x, table.to(device), shares)
    return output, torch.autograd.grad(output.float().sin().sum(), [x, shares, *layer.parameters()])


def loss_and_gradients(model, ids):
    ids = ids.to(model.device)
    loss = model(ids, labels=ids, use_cache=False).loss
    return loss, torch.autograd.grad(loss, [weight for weight in model.parameters() if weight.requires_grad])


assert_close = partial(torch.testing.assert_close, check_device=False, atol=1e-4, rtol=1e-3)


@contextmanager
def operators():
    names = []
    with stalls.OperatorWatcher(lambda op, *_: names.append(op.name())):
        yield names


@contextmanager
def messages():
    said, handler = [], logging.Handler()
    handler.emit = lambda record: said.append(record.getMessage())
    logger = logging.getLogger("lightning.pytorch.utilities.rank_zero")
    logger.addHandler(handler)
    yield said
    logger.removeHandler(handler)


@pytest.mark.hpu
def test_models_train_as_on_the_cpu_with_their_routers_and_the_host_never_waits(lazy, recwarn):
    ids = torch.randint(24, (2, 7), generator=torch.Generator().manual_seed(0))
    for kind, suits_kernel in KINDS.items():
        on_card = copy.deepcopy(reference := language_model(kind)).to("hpu")
        with messages() as said, experts.converted(on_card):
            assert_close(loss_and_gradients(on_card, ids), loss_and_gradients(reference, ids))
            layer = next(part for part in on_card.modules() if hasattr(part, "is_transposed"))
            given, before = routed(layer), emulator.counts()
            with operators() as names:
                with_gradients(layer, *given)
            assert (emulator.counts() - before).host_syncs == 0
            assert names.count(KERNEL) == names.count(BACKWARD) == (lazy and suits_kernel)
            assert experts.IMPLEMENTATION.encode() not in pickle.dumps(on_card.config)
        assert len(said) == 1 and ("fixed shapes" in said[0]) != (lazy and suits_kernel)
        assert layer.config is on_card.config
    assert not [warning for warning in recwarn if "experts" in str(warning.message)]


@pytest.mark.hpu(lazy=True)
def test_autocast_adapters_checkpoints_and_second_derivatives_go_through_the_kernel():
    ids = torch.randint(24, (2, 7), generator=torch.Generator().manual_seed(0))
    targets = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    adapters = LoraConfig(r=2, target_modules=["q_proj"], target_parameters=targets, init_lora_weights=False)
    reference = get_peft_model(language_model("qwen3_moe"), adapters).train()
    on_card = copy.deepcopy(reference).to("hpu")
    on_card.gradient_checkpointing_enable({"use_reentrant": False})
    with experts.converted(on_card), operators() as names:
        assert_close(loss_and_gradients(on_card, ids), loss_and_gradients(reference, ids))
    assert names.count(BACKWARD) == 2

    def penalty(layer):
        x, table, shares = (tensor.detach().to(layer.down_proj.device) for tensor in given)
        output = layer(x.requires_grad_(), table, shares * x.mean(1, keepdim=True))
        (gradient,) = torch.autograd.grad(output.mul_(2).square().sum(), x, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), [x, *layer.parameters()])

    on_card = copy.deepcopy(layer := layer_of("mixtral")).to("hpu")
    given = routed(layer)
    with experts.converted(on_card):
        assert_close(penalty(on_card), penalty(layer), atol=1e-2)
        with operators() as names:
            actual = with_gradients(on_card, *given, torch.autocast("hpu", torch.bfloat16)(on_card.forward))
    assert KERNEL in names
    assert_close(actual, with_gradients(layer, *given), atol=0.1, rtol=0.05)


@pytest.mark.hpu(lazy=True)
def test_a_training_graph_follows_each_new_routing(recwarn):
    on_card = copy.deepcopy(layer := layer_of("mixtral")).to("hpu")
    with experts.converted(on_card):
        graphs = GraphCache(on_card, training=True, inference=False, limit=2)
        for _ in range(4):
            given = routed(layer)
            assert_close(with_gradients(on_card, *given), with_gradients(layer, *given))
    assert (graphs.size, list(experts_kernel._obstacles.values()), recwarn.list) == (1, [None], [])


@pytest.mark.hpu
def test_compiled_layers_share_one_graph_that_holds_the_kernel(monkeypatch):
    from lightning_hpu.emulator import experts as emulated

    def backend(graph, inputs):
        graphs.append(graph.code)
        return compile_backend.compile_around_faults(graph, inputs)

    layer, graphs = layer_of("mixtral"), []
    stack, given = nn.ModuleList(copy.deepcopy(layer) for _ in range(2)).to("hpu"), routed(layer)
    compiled = torch.compile(lambda part, *inputs: part(*inputs), backend=backend, fullgraph=True)
    with experts.converted(stack, is_compiled=True):
        for part in stack:
            assert_close(with_gradients(part, *given, partial(compiled, part)), with_gradients(layer, *given))
    assert ["mixture_of_experts" in code for code in graphs] == [True]

    # Only the kernel within a graph is wrong, and not the loop that the bridge runs outside.
    stock = emulated._expert
    monkeypatch.setattr(emulated, "_expert", lambda *inputs: stock(*inputs) * (1.1 if inputs[0].is_cpu else 1))
    experts_kernel._obstacles.clear()
    with experts.converted(stack, is_compiled=True), torch.no_grad(), pytest.warns(match="In inference.*off by 10"):
        assert_close(compiled(stack[0], *(x.to("hpu") for x in given)), layer(*given))
    assert ["mixture_of_experts" in code for code in graphs] == [True, False]


@pytest.mark.hpu(lazy=True)
def test_a_kernel_that_is_missing_fails_or_is_wrong_gives_way_and_is_named_once(monkeypatch):
    def spoiled(*given):
        return stock(*given[:4], given[4].detach() + 0 * given[4], *given[5:])

    def fails(*_):
        raise RuntimeError("synStatus 26")

    def check(match):
        experts_kernel._obstacles.clear()
        with messages() as said, warnings.catch_warnings(record=True) as warned, operators() as names:
            warnings.simplefilter("always")
            for _ in range(2):
                assert_close(with_gradients(on_card, *given), with_gradients(layer, *given))
        assert sum(match in str(one) for one in (*said, *(warning.message for warning in warned))) == 1
        assert KERNEL not in names

    on_card = copy.deepcopy(layer := layer_of("mixtral")).to("hpu")
    given, stock = routed(layer), experts_kernel._fused
    with experts.converted(on_card):
        for function, match in ((spoiled, "off by 100.00%"), (fails, "synStatus 26")):  # the first, for routers alone
            with monkeypatch.context() as patch:
                patch.setattr(experts_kernel, "_fused", function)
                check(match)
        offered = type("Release", (), {"mixture_of_experts": torch.ops.hpu.mixture_of_experts})
        offered.mixture_of_experts_recomp_fwd = torch.ops.hpu.mixture_of_experts_recomp_fwd
        monkeypatch.setattr(torch.ops, "hpu", offered)
        check("no backward pass")
        with torch.no_grad(), operators() as names:
            assert_close(on_card(*(x.to("hpu") for x in given)), layer(*given))
        assert KERNEL in names
        del offered.mixture_of_experts
        check("no kernel")


@pytest.mark.hpu(lazy=True)
def test_a_layer_is_recognised_by_what_it_computes():
    layer = layer_of("mixtral").bfloat16()
    given = routed(layer, dtype=torch.bfloat16)
    gates = {"relu": True, "gelu": True, "gelu_pytorch_tanh": True, "relu2": False, "quick_gelu": False}
    cases = [(ACT2FN[name], suits) for name, suits in gates.items()]
    for layer.act_fn, suits_kernel in [*cases, (nn.Sequential(nn.SiLU(), nn.Hardtanh(-100, 100)), False)]:
        on_card = copy.deepcopy(layer).to("hpu")
        with experts.converted(on_card), operators() as names:
            assert_close(with_gradients(on_card, *given), with_gradients(layer, *given), atol=0.15, rtol=0.1)
        assert (KERNEL in names) == suits_kernel, layer.act_fn


@pytest.mark.hpu(lazy=True)
def test_decoding_costs_the_flops_and_bytes_of_the_chosen_experts_in_one_launch():
    kernel, fixed = (cost(kind, 32, 4, 4, trains=False) for kind in ("kernel", "fixed shapes"))
    assert (kernel.flops_over_least, fixed.flops_over_least) == (1, 32 / 4)
    assert kernel[3:] == fixed[3:] == (1, 0, 0)  # launches, compilations and waits
    one_expert = 3 * 256 * 128 * 2 / 1e6
    assert cost("kernel", 32, 4, 1, trains=False).megabytes == pytest.approx(4 * one_expert, rel=0.01)
    assert cost("kernel", 8, 2, 16, trains=True).flops_over_least == pytest.approx(4 / 3)


@pytest.mark.hpu
def test_the_bare_kernel_runs_every_expert_in_plain_eager_mode_and_converts_nothing():
    layer = layer_of("mixtral").to("hpu")
    x, table, shares = (tensor.to("hpu") for tensor in routed(layer))
    weights, kernel = (layer.gate_up_proj.unbind(), layer.down_proj.unbind()), torch.ops.hpu.mixture_of_experts
    with FlopCounterMode(display=False) as counter:
        output = kernel.fused_weights(x, table, shares, *weights, True, "silu", 0, 3)
    assert_close(output, layer.cpu()(x.cpu(), table.cpu(), shares.cpu()))
    assert counter.get_total_flops() == 2 * len(x) * sum(weight.numel() for weight in layer.parameters())
    for message, given in {
        "one floating type": (shares.bfloat16(), *weights, True, "silu", 0, 3),
        "weights of shape": (shares, *weights, False, "silu", 0, 3),
        "not found": (shares, *weights, True, "tanh", 0, 3),
        "both included": (shares, *weights, True, "silu", 0, 4),
    }.items():
        with pytest.raises(RuntimeError, match=message), torch.autocast("hpu", torch.bfloat16):
            kernel.fused_weights(x, table, *given)


@pytest.mark.hpu
def test_a_model_without_experts_hears_nothing_and_other_experts_are_named(recwarn):
    with messages() as said, experts.converted(nn.Linear(2, 2)):
        assert not said and not recwarn.list
    with pytest.warns(UserWarning, match="Llama4TextExperts run as they are"):
        experts.converted(language_model("llama4_text")).__enter__()


@pytest.mark.parametrize("kind", sorted(UNUSUAL.keys() & set(CONFIG_MAPPING)))
def test_fixed_shapes_agree_with_transformers_for_few_tokens_and_for_many(kind):
    sizes = dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 12) | {"moe_hidden_size": 32}
    config = tiny_config(kind, sizes)
    source = importlib.import_module(type(config).__module__.replace("configuration_", "modeling_"))
    torch.manual_seed(0)
    layer = getattr(source, UNUSUAL[kind])(config)
    for weight in layer.parameters():
        nn.init.normal_(weight, std=0.2)
    for tokens, rows in ((1, 2), (2, 4), (3, 36)):  # the rows that pass through an expert
        given, layer.config._experts_implementation = routed(layer, tokens), "eager"
        expected = with_gradients(layer, *given)
        with experts.converted(layer):
            assert_close(with_gradients(layer, *given), expected)
            with FlopCounterMode(display=False) as counter, torch.no_grad():
                layer(*given)
        weights = sum(weight[0].numel() for weight in layer.parameters() if weight.dim() == 3)
        assert counter.get_total_flops() == 2 * rows * weights


@pytest.mark.hpu(ranks=2)
def test_a_sharded_run_with_the_switch_trains_as_plain_pytorch_and_leaves_no_trace():
    class Module(LightningModule):
        def training_step(self, ids):
            return self.net(ids, labels=ids, use_cache=False).loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    module, reference = Module(), language_model("mixtral")
    module.net, ids = copy.deepcopy(reference).train(), torch.arange(14).view(2, 7)
    strategy = HPUFSDPStrategy(gaudi_config=GaudiConfig(use_fused_experts=True, torch_compile=True))
    trainer(strategy=strategy, devices=2, max_epochs=1).fit(module, DataLoader([ids], None))
    _, gradients = loss_and_gradients(reference, ids)
    expected = {name: p - 0.1 * grad for (name, p), grad in zip(reference.named_parameters(), gradients, strict=True)}
    state = gather_state_dict(module.net)
    if rank() == 0:
        assert_close({name: state[name] for name in expected}, expected)
    assert set(experts_kernel._obstacles.values()) == {None} and not experts_kernel._reported
    assert module.net.model.layers[0].mlp.experts.config is module.net.config
