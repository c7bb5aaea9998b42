"""Attention on a card gives the CPU's result and gradients, with the fused kernel wherever that can."""

import copy
import inspect
import itertools
import math
import random
from collections import Counter
from contextlib import suppress

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from transformers import AutoModel
from transformers.integrations import sdpa_attention

from lightning_hpu import GaudiConfig, SingleHPUStrategy
from lightning_hpu._core import bridge, kernels
from lightning_hpu._core.compilation import CompiledRegions
from lightning_hpu._core.kernels import attention, attention_inputs, attention_recipes
from lightning_hpu.emulator import counts
from lightning_hpu.utilities import attention_calls
from tests.models import Regression, loader, trainer
from tests.processes import BARE, fork_ranks
from tests.tiny_configs import tiny_config

pytestmark = pytest.mark.hpu

attend = F.scaled_dot_product_attention


def inputs(queries=5, keys=5, key_heads=4, dtype=torch.float32):
    """As models make them: views of tensors [batch, tokens, heads, width]."""
    shapes = (2, queries, 4, 8), (2, keys, key_heads, 8), (2, keys, key_heads, 6)
    return [torch.randn(shape, dtype=dtype).transpose(1, 2) for shape in shapes]


def with_gradients(function, tensors, device, **options):
    tensors = [x if x is None else x.detach().to(device).requires_grad_(x.requires_grad) for x in tensors]
    trained = [x.requires_grad_() for x in tensors[:3]] + [x for x in tensors[3:] if x is not None and x.requires_grad]
    output = function(*tensors, **options)
    return output, torch.autograd.grad(output.float().sin().sum(), trained)


def assert_as_on_cpu(*tensors, function=attend, tolerance=1e-5, **options):
    """Return the paths that the card took."""
    with sdpa_kernel(SDPBackend.MATH):
        expected = with_gradients(attend, tensors, "cpu", **options)
    before = Counter(attention_calls())
    actual = with_gradients(function, tensors, "hpu", **options)
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance, check_device=False)
    return list(Counter(attention_calls()) - before)


def masks(queries, keys):
    """Left padding hides whole slices of keys, and with causality all keys of some queries."""
    is_real = torch.arange(keys) >= torch.tensor([0, keys - 2])[:, None, None, None]
    causal = is_real & torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)
    yield from (None, is_real, is_real.expand(2, 4, queries, keys), causal, causal[0, 0])
    for hidden in (-math.inf, torch.finfo().min):
        yield torch.zeros(causal.shape).masked_fill(~causal, hidden)
    yield torch.randn(1, 4, 1, keys)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 3e-2)])
def test_masks_causality_grouped_heads_and_cached_decoding(dtype, tolerance, lazy, recwarn):
    torch.manual_seed(0)
    for (queries, keys), key_heads in itertools.product([(7, 7), (1, 140), (3, 140), (140, 140)], [4, 2, 1]):
        tensors, options = inputs(queries, keys, key_heads, dtype), {"enable_gqa": True, "tolerance": tolerance}
        for mask in masks(queries, keys):
            assert assert_as_on_cpu(*tensors, mask, scale=0.2, **options) == ["fused"]
        assert assert_as_on_cpu(*tensors, is_causal=True, **options) == ["fused"]
    assert assert_as_on_cpu(*(x[0] for x in inputs()), torch.randn(5, 5)) == ["fused"]
    assert not recwarn.list


def test_layers_share_a_mask_until_it_changes():
    tensors, mask = inputs(), torch.randn(2, 1, 5, 5)
    query, key, value, on_card = (x.detach().to("hpu") for x in (*tensors, mask))
    query.requires_grad_()
    kept = set()

    def keep(saved):
        if saved.shape == mask.shape:
            kept.add(saved.data_ptr())
        return saved

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda saved: saved):
        outputs = [attend(query, key, value, on_card) for _ in range(3)]
    assert len(kept) == 1
    torch.testing.assert_close(outputs[2].cpu(), attend(*tensors, mask))
    torch.testing.assert_close(attend(query, key, value, on_card.neg_()).cpu(), attend(*tensors, -mask))


def record_kernel(monkeypatch):
    """Return a list that gets the arguments of each call."""
    calls, stock = [], bridge.fused_attention
    monkeypatch.setattr(bridge, "fused_attention", lambda *given: calls.append(given) or stock(*given))
    return calls


def test_packed_rows_reach_the_kernel_with_grouped_keys_and_one_mask_for_each_kind_of_layer(lazy, monkeypatch):
    def gradient(net):
        output = net(ids.to(net.device), position_ids=positions.to(net.device), use_cache=False).last_hidden_state
        return torch.autograd.grad(output.sin().sum(), net.get_input_embeddings().weight)

    torch.manual_seed(0)
    model = AutoModel.from_config(tiny_config("gemma3_text", {}), attn_implementation="sdpa")
    ids, positions = torch.randint(4, 24, (2, 16)), torch.arange(16) % torch.tensor([[9], [11]])
    on_card = copy.deepcopy(model).to("hpu").train()
    on_card.gradient_checkpointing_enable({"use_reentrant": False})
    torch.testing.assert_close(gradient(on_card), gradient(model), check_device=False, atol=1e-3, rtol=1e-3)
    calls = record_kernel(monkeypatch)
    gradient(on_card)
    can_group = attention.GROUPED_HEADS in inspect.getsource(sdpa_attention)  # Transformers 5.0 cannot
    assert [(key.shape[1], mask.shape) for _, key, _, mask, *_ in calls] == [
        (2 if can_group else 4, (2, 1, 16, 16))
    ] * 8
    assert len({mask.data_ptr() for _, _, _, mask, *_ in calls}) == 2
    assert not attention_inputs.prepared_masks
    attend(*(x.to("hpu") for x in inputs(1, 9, key_heads=2)), enable_gqa=True)
    assert calls[-1][0].shape == (2, 2, 2, 8)  # in decoding, a key's heads are its queries


def test_compiled_blocks_keep_one_mask_between_them(recwarn):
    def gradient(net):
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
            output = net(ids.to(net.device), attention_mask=is_real.to(net.device), use_cache=False).last_hidden_state
        return torch.autograd.grad(output.sin().sum(), net.get_input_embeddings().weight)

    def keep(saved):
        kept.extend([saved.data_ptr()] * (saved.shape[-2:] == (11, 11)))
        return saved

    torch.manual_seed(0)
    model = AutoModel.from_config(tiny_config("llama", {"num_hidden_layers": 3}), attn_implementation="sdpa")
    on_card, ids, kept = copy.deepcopy(model).to("hpu"), torch.randint(4, 24, (2, 11)), []
    regions = CompiledRegions(on_card)
    for padding in (3, 5):  # on the left, so that some queries see nothing
        is_real = torch.arange(11) >= torch.tensor([[0], [padding]])
        expected, kept = gradient(model), []
        torch.testing.assert_close(gradient(on_card), expected, check_device=False, atol=1e-3, rtol=1e-3)
    assert (len(kept), len(set(kept)), len(attention_inputs.prepared_masks)) == (3, 1, 0)
    regions.remove()
    assert not [warning for warning in recwarn if "uncompiled" in str(warning.message)]


def test_kept_scores_give_the_same_gradients_for_more_memory(lazy, monkeypatch, recwarn):
    def held_bytes(dropout):
        tensors = [x.to("hpu").requires_grad_() for x in inputs(64, 64)]
        attend(*tensors, dropout_p=dropout)  # the first call is compared with the plain path
        before, output = torch.hpu.memory_allocated(), attend(*tensors, dropout_p=dropout)
        return torch.hpu.memory_allocated() - before - output.nbytes

    def weights_of(value):
        return attend(query, query, value, dropout_p=0.5)

    torch.manual_seed(0)
    scores = 2 * 4 * 64 * 64
    assert held_bytes(0.1) < scores / 4
    kernels.configure(kernels.Settings(recompute_attention=False))
    assert [round(held_bytes(dropout) / scores) for dropout in (0.0, 0.1)] == [4, 5]
    calls = record_kernel(monkeypatch)
    for (queries, keys), dtype in itertools.product([(7, 7), (1, 140)], [torch.float32, torch.bfloat16]):
        tensors, tolerance = inputs(queries, keys, 2, dtype), 1e-5 if dtype == torch.float32 else 4e-2
        for mask, is_causal in [(None, True), *((mask, False) for mask in masks(queries, keys))]:
            assert assert_as_on_cpu(*tensors, mask, is_causal=is_causal, enable_gqa=True, tolerance=tolerance) == [
                "fused"
            ]
    if not lazy:
        compiled = torch.compile(lambda *given: attend(*given), backend="hpu_backend", fullgraph=True)
        assert assert_as_on_cpu(*inputs(), list(masks(5, 5))[3], function=compiled) == ["fused"]
    query, value = torch.randn(1, 2, 8, 8).to("hpu"), torch.eye(8).expand(1, 2, -1, -1).to("hpu").requires_grad_()
    (weights := checkpoint(weights_of, value, use_reentrant=True)).sum().backward()
    torch.testing.assert_close(value.grad[..., 0], weights.sum(2))
    assert not any(recompute for *_, recompute in calls)
    with torch.no_grad():
        weights_of(value)
    assert calls[-1][-1]  # inference would keep them for nothing
    assert not [warning for warning in recwarn if "attention" in str(warning.message)]


def test_each_form_of_the_kernel_is_checked_for_itself(monkeypatch):
    stock, tensors = bridge.fused_attention, inputs()
    monkeypatch.setattr(bridge, "fused_attention", lambda *given: stock(*given) * (1 if given[-1] else 1.01))
    assert assert_as_on_cpu(*tensors) == ["fused"]
    kernels.configure(kernels.Settings(recompute_attention=False))
    with pytest.warns(UserWarning, match=r"off by 1\.00%"):
        assert assert_as_on_cpu(*tensors) == ["the fused kernel gave a wrong result"]


def test_a_mask_and_causality_together():
    tensors, mask = inputs(), torch.randn(2, 1, 5, 5)
    folded = mask.masked_fill(torch.ones(5, 5).triu(1).bool(), -math.inf)
    actual = attend(*(x.to("hpu") for x in (*tensors, mask)), is_causal=True)
    torch.testing.assert_close(actual.cpu(), attend(*tensors, folded))


def test_compiled_and_in_inference_mode():
    compiled = torch.compile(lambda *given: attend(*given), backend="hpu_backend", fullgraph=True)
    tensors, mask = inputs(), list(masks(5, 5))[3]
    assert assert_as_on_cpu(*tensors, mask, function=compiled) == ["fused"]
    for function in (attend, compiled):
        before = attention_calls()["fused"]
        with torch.inference_mode():
            actual = function(*(x.to("hpu") for x in (*tensors, mask)))
        torch.testing.assert_close(actual.cpu(), attend(*tensors, mask))
        assert attention_calls().keys() == {"fused"} and attention_calls()["fused"] > before


def test_the_default_backend_stays_fused_when_shapes_change():
    compiled = torch.compile(lambda *given: attend(*given))
    for length in (5, 6):
        assert assert_as_on_cpu(*inputs(length, length), function=compiled) == ["fused"]


def test_dropout_drops_the_same_weights_in_both_passes(lazy):
    torch.manual_seed(0)
    query, key = (torch.randn(1, 2, 64, 8).to("hpu") for _ in "qk")
    value = torch.eye(64).expand(1, 2, -1, -1).to("hpu").requires_grad_()
    weights = attend(query, key, value, dropout_p=0.25)  # of an identity, the output is the weights
    weights.sum().backward()
    exact = attend(query.cpu(), key.cpu(), value.detach().cpu())
    assert (weights == 0).float().mean().item() == pytest.approx(0.25, abs=0.02)
    torch.testing.assert_close(weights.cpu(), exact * (weights.cpu() != 0) / 0.75)
    torch.testing.assert_close(value.grad[..., 0], weights.sum(2))
    assert attention_calls() == {"fused": 1}


def test_what_the_kernel_gets_wrong_takes_the_plain_path_and_is_counted():
    assert assert_as_on_cpu(*inputs(), torch.randn(1, 4, 5, 5, requires_grad=True)) == ["its mask needs a gradient"]
    assert assert_as_on_cpu(*inputs(dtype=torch.float16), tolerance=1e-2) == ["its inputs are torch.float16"]
    assert assert_as_on_cpu(*(x[None] for x in inputs())) == ["its inputs have unusual shapes or types"]
    dynamic = torch.compile(lambda *given: attend(*given), backend="hpu_backend", dynamic=True)
    assert assert_as_on_cpu(*inputs(), function=dynamic) == ["it is compiled without `dynamic=False`"]
    with pytest.raises(RuntimeError, match="must match"):
        attend(*(x.to("hpu") for x in inputs(key_heads=2)))


def heads_of(projection):
    """As GPT-2 makes them: three views of one tensor."""
    return [part.unflatten(-1, (2, 4)).transpose(1, 2) for part in projection.chunk(3, -1)]


# Each takes a tensor [4, 6, 24] and the kernel. Within a list, the bridge takes the later calls for the first.
CONFUSED = {
    "slices": [
        lambda x, kernel, part=part: kernel(*heads_of(x[part])) for part in ((), slice(2), (slice(4), slice(3)))
    ],
    "offsets": [lambda x, kernel, half=half: kernel(*heads_of(x.chunk(2)[half])) for half in (0, 1)],
    "lengths": [lambda x, kernel, batch=batch: kernel(*heads_of(x.view(batch, -1, 24))) for batch in (3, 8)],
    "axes": [lambda x, kernel, batch=batch: kernel(*[x.view(batch, 3, -1, 8)] * 3) for batch in (4, 6)],
    "gradients": [
        lambda x, kernel, order=order: torch.cat([kernel(*[x[None]] * 3), x[None]][::order], -1) for order in (1, -1)
    ],
}


def result_and_gradient(function, x, kernel):
    output = function(x := x.detach().requires_grad_(), kernel)
    return output, torch.autograd.grad(output.sin().sum(), x)


def bare_kernel(*tensors):
    return bridge.fused_attention(*tensors, None, 0.0, False, None)


def test_layouts_that_the_bridge_confuses_stay_fused_and_right(recwarn):
    x = torch.randn(4, 6, 24, generator=torch.Generator().manual_seed(0))
    for first, *others in CONFUSED.values():
        with suppress(RuntimeError):  # an earlier list may have taken its recipe
            result_and_gradient(first, x.to("hpu"), bare_kernel)
        for function in others:
            with pytest.raises(RuntimeError, match="for the same"):
                result_and_gradient(function, x.to("hpu"), bare_kernel)
    for function in [*itertools.chain(*CONFUSED.values())] * 2:
        actual, expected = (result_and_gradient(function, x.to(device), attend) for device in ("hpu", "cpu"))
        torch.testing.assert_close(actual, expected, check_device=False, atol=1e-5, rtol=1e-4)
    assert attention_calls().keys() == {"fused"}
    assert not recwarn.list


def test_a_tag_changes_no_scale_in_float32_and_tells_all_layouts_apart(monkeypatch):
    draws = random.Random(0)
    for tags in (attention_recipes._TAGS, 300):  # the second makes hashes collide
        monkeypatch.setattr(attention_recipes, "_TAGS", tags)
        for scale in (0.0, 1.0, -0.5, 128**-0.5, *(draws.lognormvariate(0, 9) for _ in range(20))):
            scales = [attention_recipes.tagged(scale, (tags, index)) for index in range(200)]
            assert len(set(scales)) == 200
            assert (torch.tensor(scales) == torch.tensor(scale)).all()


@pytest.mark.parametrize("kind", ["bert", "llama", "gpt2"])
def test_models_stay_fused_when_batches_of_as_many_tokens_change_their_shape(kind):
    model = AutoModel.from_config(tiny_config(kind, {}), attn_implementation="sdpa")
    on_card = copy.deepcopy(model).to("hpu")
    for shape in ((4, 6), (6, 4), (2, 12), (4, 6)):
        ids, target, results = torch.randint(4, 24, shape), torch.randn(*shape, 32), []
        for net in (on_card, model):
            output = net(ids.to(net.device)).last_hidden_state
            results.append(torch.autograd.grad(output, net.get_input_embeddings().weight, target.to(net.device)))
        torch.testing.assert_close(*results, check_device=False, atol=1e-3, rtol=1e-3)
    assert attention_calls() == {"fused": 16}


@pytest.mark.parametrize("key_heads", [4, 2])
def test_the_kernel_is_one_launch_forward_and_one_backward(key_heads):
    tensors = [x.to("hpu").requires_grad_() for x in inputs(key_heads=key_heads)]
    gradient = torch.randn(2, 5, 4, 6).to("hpu").transpose(1, 2)
    for _ in range(2):  # the first call is compared with the plain path
        start = counts()
        output = attend(*tensors, dropout_p=0.1, enable_gqa=True)
        middle = counts()
        torch.autograd.grad(output, tensors, gradient)
    assert ((middle - start).flushes, (counts() - middle).flushes, (counts() - start).compilations) == (1, 1, 0)


def test_a_mask_whose_offsets_would_wrap_is_applied_in_tiles(lazy, monkeypatch):
    monkeypatch.setattr("lightning_hpu.emulator.attention._OFFSETS_WRAP_AT", 12 * 4 * 4)
    monkeypatch.setattr(attention_inputs, "MOST_MASK_BYTES", 12 * 4 * 4 - 1)
    tensors = inputs(11, 12, key_heads=2)
    whole = [x.to("hpu") for x in (*tensors, torch.zeros(2, 1, 11, 12))]
    assert bridge.fused_attention(*whole, 0.0, False, None).isnan().all()
    for mask in [*masks(11, 12), torch.randn(2, 4, 11, 12)]:
        assert assert_as_on_cpu(*tensors, mask, enable_gqa=True) == ["fused"]
    assert assert_as_on_cpu(*tensors, is_causal=True, enable_gqa=True) == ["fused"]


def test_tiles_begin_at_two_gibibytes(monkeypatch):
    def record(query, key, value, mask, *_):
        planes.append(mask.shape[-2:].numel() * mask.element_size())
        return query

    monkeypatch.setattr(bridge, "fused_attention", record)
    for tokens, tiles in ((2**15 - 1, 1), (2**15, 2), (2**16, 5)):
        planes = []
        with FakeTensorMode():
            x = torch.empty(1, 1, tokens, 8, dtype=torch.bfloat16, device="hpu")
            assert attend(x, x, x, torch.empty(tokens, tokens, dtype=torch.bool, device="hpu")).shape == x.shape
        assert (len(planes), sum(planes)) == (tiles, 2 * tokens**2)
        assert max(planes) < 2**31


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_learned_bias_with_dropout_in_a_checkpoint(reentrant):
    def layer(value):
        return attend(query, query, value, bias * 2, dropout_p=0.5)

    query, bias = torch.randn(1, 2, 8, 8).to("hpu"), torch.randn(1, 2, 8, 8).to("hpu").requires_grad_()
    value = torch.eye(8).expand(1, 2, -1, -1).to("hpu").requires_grad_()
    weights = checkpoint(layer, value, use_reentrant=reentrant)
    weights.sum().backward()
    torch.testing.assert_close(value.grad[..., 0], weights.sum(2))
    assert bias.grad.any()


def test_a_second_derivative_is_refused_with_a_remedy_that_works():
    def penalty(device):
        x = query.to(device).requires_grad_()
        (gradient,) = torch.autograd.grad(attend(x, x, x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), x)

    query = inputs()[0]
    with pytest.raises(RuntimeError, match=r"differentiated twice.*sdpa_kernel"):
        penalty("hpu")
    with sdpa_kernel(SDPBackend.MATH):
        torch.testing.assert_close(penalty("hpu"), penalty("cpu"), check_device=False, atol=1e-3, rtol=1e-4)


def test_each_kind_of_input_is_checked_once_and_a_wrong_one_stays_plain(lazy, monkeypatch):
    def wrong_when_causal(query, key, value, mask, dropout, is_causal, *others):
        return stock(query, key, value, mask, dropout, is_causal, *others) * (1.01 if is_causal else 1)

    stock, tensors = bridge.fused_attention, inputs()
    monkeypatch.setattr(bridge, "fused_attention", wrong_when_causal)
    with pytest.warns(UserWarning, match=r"off by 1\.00% for queries of shape \[2, 4, 5, 8\]") as caught:
        for _ in range(2):
            assert assert_as_on_cpu(*tensors, is_causal=True) == ["the fused kernel gave a wrong result"]
    assert len(caught) == 1
    on_card, waits = [x.to("hpu") for x in tensors], []
    for _ in range(2):
        before = counts()
        attend(*on_card)
        waits.append((counts() - before).host_syncs)
    assert (waits, attention_calls()["fused"]) == ([1, 0], 2)


@pytest.mark.parametrize("spoiled", range(3), ids=["query", "key", "value"])
def test_a_wrong_backward_pass_is_noticed_even_after_the_forward_pass_was_found_right(spoiled, lazy, monkeypatch):
    def wrong_backward(*given):
        given = list(given)
        given[spoiled] = given[spoiled].view_as(given[spoiled])
        if given[spoiled].requires_grad:
            given[spoiled].register_hook(lambda gradient: gradient * 1.01)
        return stock(*given)

    stock, tensors = bridge.fused_attention, inputs()
    monkeypatch.setattr(bridge, "fused_attention", wrong_backward)
    attend(*(x.to("hpu") for x in tensors))
    assert attention_calls() == {"fused": 1}
    with pytest.warns(UserWarning, match=r"off by 1\.00%"):
        assert assert_as_on_cpu(*tensors) == ["the fused kernel gave a wrong result"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_gradients_that_are_mere_rounding_raise_no_alarm_and_the_check_draws_nothing(dtype, recwarn):
    query, key, value = (x.to("hpu").requires_grad_() for x in inputs(dtype=dtype))
    states = torch.get_rng_state(), torch.hpu.get_rng_state()
    attend(query, key[:, :, :1], value[:, :, :1])
    attend(query, key * 0 + 30, value)
    attend(query[:, :, 1:] * 1000, key, value)
    checkpoint(attend, query[:1], key[:1], value[:1], use_reentrant=False).sum().backward()
    assert attention_calls().keys() == {"fused"}
    assert not recwarn.list
    torch.testing.assert_close((torch.get_rng_state(), torch.hpu.get_rng_state()), states)


def test_the_switches_hold_for_the_time_of_a_run(monkeypatch):
    def make_net():
        return nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0)

    for is_on, calls in ((False, {}), (True, {"fused": 6})):
        strategy = SingleHPUStrategy(gaudi_config=GaudiConfig(use_fused_attention=is_on))
        trainer(strategy=strategy).fit(Regression(make_net), loader())
        assert attention_calls() == calls
    given, strategy = record_kernel(monkeypatch), SingleHPUStrategy(gaudi_config=GaudiConfig(recompute_attention=False))
    trainer(strategy=strategy).fit(Regression(make_net), loader())
    assert {recompute for *_, recompute in given} == {False}
    assert kernels.settings.recompute_attention


@pytest.mark.hpu(cards=0)
@pytest.mark.slow
def test_a_layer_at_2048_tokens_peaks_at_under_a_fifth_of_the_plain_paths_memory():
    """What the step itself allocates: inputs, activations and gradients."""

    def peak():
        from transformers import BertConfig
        from transformers.models.bert.modeling_bert import BertLayer

        layer = BertLayer(BertConfig(attn_implementation="sdpa")).to("hpu")
        weights = torch.hpu.memory_allocated()
        is_real = (torch.arange(2048) < 2000).to("hpu").expand(1, 1, 2048, 2048)
        output = layer(torch.randn(1, 2048, 768).to("hpu"), is_real)
        (output[0] if isinstance(output, tuple) else output).sum().backward()
        return torch.hpu.max_memory_allocated() - weights

    (fused,), (plain,) = fork_ranks(peak), fork_ranks(peak, env=BARE)
    print(f"fused {fused / 2**20:.0f} MiB, plain {plain / 2**20:.0f} MiB")
    assert fused < plain / 5
