import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F
from transformers import AutoTokenizer, T5Config, T5ForConditionalGeneration

from lightning_hpu import emulator
from lightning_hpu._core import bridge
from lightning_hpu._core.compilation import CompiledRegions
from lightning_hpu._core.graphs import GraphCache
from lightning_hpu_recipes.t5.decoding import Generator
from tests.processes import fork_ranks


def tiny_t5(seed=0, layers=2):
    """With a vocabulary so small that rows end by themselves, at different steps."""
    torch.manual_seed(seed)
    sizes = {"vocab_size": 12, "d_model": 16, "d_kv": 4, "d_ff": 16, "num_layers": layers, "num_heads": 2}
    model = T5ForConditionalGeneration(T5Config(**sizes, decoder_start_token_id=0)).eval()
    for parameter in model.parameters():
        if parameter.dim() > 1:
            torch.nn.init.normal_(parameter, std=0.7)
    model.lm_head.weight = torch.nn.Parameter(torch.randn(12, 16))
    return model


def sources(seed, length=8, batch=4):
    torch.manual_seed(seed)
    mask = (torch.arange(length) < torch.randint(1, length + 1, (batch, 1))).long()
    return torch.randint(2, 12, (batch, length)) * mask, mask


def expected(model, input_ids, mask, max_new_tokens, **settings):
    tokens = model.generate(input_ids, attention_mask=mask, max_new_tokens=max_new_tokens, **settings)[:, 1:]
    tokens = F.pad(tokens, (0, max_new_tokens - tokens.shape[1]))
    is_end = tokens == 1
    return tokens.masked_fill(is_end.cumsum(1) - is_end.long() > 0, 0)  # their beam search pads with the end token


@pytest.mark.parametrize(
    "settings", [{}, {"num_beams": 4, "length_penalty": 2.0, "no_repeat_ngram_size": 3, "min_length": 8}]
)
def test_t5_small_gives_the_tokens_of_generate(settings):
    model = T5ForConditionalGeneration.from_pretrained("google-t5/t5-small")
    texts = [
        "translate English to German: Good morning.",
        "summarize: The tower is 324 metres tall, about the same height as an 81-storey building, and the tallest"
        " structure in Paris. Its base is square, measuring 125 metres on each side.",
    ]
    batch = AutoTokenizer.from_pretrained("google-t5/t5-small")(texts, padding=True, return_tensors="pt")
    inputs = batch["input_ids"], batch["attention_mask"]
    assert torch.equal(
        Generator(model, max_new_tokens=16, **settings)(*inputs), expected(model, *inputs, 16, **settings)
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 1.5, "min_new_tokens": 2},
        {"num_beams": 2},
        {"num_beams": 3, "early_stopping": True, "no_repeat_ngram_size": 2},
        {"num_beams": 3, "early_stopping": "never", "length_penalty": 0.6},
        {"num_beams": 4, "length_penalty": -0.5, "repetition_penalty": 1.2, "min_length": 4},
    ],
)
def test_random_models_give_the_tokens_of_generate(settings):
    lengths = set()
    for seed in range(4):
        model = tiny_t5(seed)
        generator = Generator(model, max_new_tokens=10, **settings)
        for inputs in (sources(seed), sources(seed + 10, length=5), sources(seed + 20)):
            tokens = generator(*inputs)
            assert torch.equal(tokens, expected(model, *inputs, 10, **settings))
            lengths.update((tokens == 1).long().argmax(1).tolist())
    assert len(lengths) > 2


@pytest.mark.hpu
@pytest.mark.filterwarnings("error:.*HPU graph")
@pytest.mark.parametrize(("lazy", "beams"), [(True, 1), (True, 3), (False, 3)])
def test_warm_steps_neither_compile_nor_run_python(lazy, beams):
    model, settings = tiny_t5(layers=1), {"num_beams": beams, "min_new_tokens": 17}
    references = [expected(model, *sources(seed), 20, **settings) for seed in range(3)]
    model.to("hpu")
    speed_up = GraphCache(model, training=False, inference=True, limit=8) if lazy else CompiledRegions(model)
    generator = Generator(model, max_new_tokens=20, speed_up=speed_up.add, **settings)
    for seed, reference in enumerate(references):
        inputs = [tensor.to("hpu") for tensor in sources(seed)]
        bridge.mark_step()
        before = emulator.counts()
        assert torch.equal(generator(*inputs).cpu(), reference)
    used = emulator.counts() - before
    assert (used.compilations, used.host_syncs) == (0, 3)  # two checks and the result
    assert not lazy or speed_up.size == 3


def test_sharded_ranks_stop_together():
    def run():
        dist.init_process_group("gloo")
        model, overrides = tiny_t5(), {"min_new_tokens": 9} if os.environ["RANK"] == "0" else {}
        overrides["suppress_tokens"] = list(range(2, 12)) + ([] if overrides else [0])
        reference = expected(model, *sources(dist.get_rank()), 12, **overrides)
        mesh = init_device_mesh("cpu", (2,))
        for part in (*model.encoder.block, *model.decoder.block, model):
            fully_shard(part, mesh=mesh)
        tokens = Generator(model, max_new_tokens=12, in_step=True, **overrides)(*sources(dist.get_rank()))
        assert torch.equal(tokens, reference)
        return bool((tokens[:, 0] == 1).all())

    assert fork_ranks(run, ranks=2, cards=0) == [False, True]


@pytest.mark.parametrize("settings", [{"do_sample": True}, {"num_beams": 2}])
def test_several_summaries_are_refused_by_name(settings):
    with pytest.raises(ValueError, match="`num_return_sequences` is not offered for T5"):
        Generator(tiny_t5(), max_new_tokens=4, num_return_sequences=2, **settings)
