import random

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, MambaConfig

from lightning_hpu import emulator
from lightning_hpu._core.compilation import CompiledRegions
from lightning_hpu._core.graphs import GraphCache
from lightning_hpu_recipes.llm import Generator
from tests.recipes.llm import tiny


def graphs(model, limit=32):
    return GraphCache(model, training=False, inference=True, limit=limit)


@pytest.mark.parametrize("kind", ["llama", "bloom", "gpt2"])
@pytest.mark.parametrize(
    "settings",
    [
        {"eos_token_id": [2, 7]},
        {"repetition_penalty": 1.4, "no_repeat_ngram_size": 2, "min_new_tokens": 3},
        {"num_beams": 3, "eos_token_id": [2, 7], "length_penalty": 0.5, "repetition_penalty": 1.2},
    ],
)
def test_any_batch_gives_the_tokens_of_generate_on_each_prompt_alone(kind, settings):
    draw, model = random.Random(0), tiny.model(kind)
    prompts = tiny.prompts([1, 38, *(draw.randint(1, 30) for _ in range(6)), 2, 3, 3, 4])
    budgets = [draw.choice([1, 5, 12, 12]) for _ in prompts]
    expected = [tiny.generate(model, *request, **settings) for request in zip(prompts, budgets, strict=True)]
    assert kind == "gpt2" or any(len(tokens) < budget for tokens, budget in zip(expected, budgets, strict=True))
    for batch_size, bucket_size in ((1, 32), (3, 4), (12, 16)):
        generator = Generator(model, batch_size=batch_size, max_length=50, bucket_size=bucket_size, **settings)
        assert generator(prompts, budgets) == expected


@pytest.mark.hpu
@pytest.mark.filterwarnings("error:.*HPU graph")
@pytest.mark.parametrize("kind", ["smollm2", "bloom"])
def test_a_card_gives_the_tokens_of_generate_alone_and_batched(kind, lazy):
    if kind == "bloom":
        model, prompts = tiny.model(kind), tiny.prompts([4, 1])
    else:
        model = AutoModelForCausalLM.from_pretrained(tiny.SMOL, dtype=torch.float32)
        prompts = AutoTokenizer.from_pretrained(tiny.SMOL)(["The capital of France", "Paris"]).input_ids
    expected = [tiny.generate(model, prompt, 4) for prompt in prompts]
    model.to("hpu")
    options = {"max_length": 8, "speed_up": graphs(model).add if lazy else None}
    assert Generator(model, batch_size=1, **options)(prompts[:1], 4) == expected[:1]
    assert Generator(model, batch_size=2, **options)(prompts, 4) == expected


def test_smollm2_gives_the_tokens_of_generate_alone_and_batched():
    model = AutoModelForCausalLM.from_pretrained(tiny.SMOL, dtype=torch.float32)
    texts = ["DeepSpeed is a machine learning framework", "Paris", "One, two, three, four, five, six, seven,"]
    prompts = AutoTokenizer.from_pretrained(tiny.SMOL)(texts).input_ids
    expected = [tiny.generate(model, prompt, 8) for prompt in prompts]
    assert Generator(model, batch_size=1, max_length=24, bucket_size=8)(prompts[:1], 8) == expected[:1]
    assert Generator(model, batch_size=2, max_length=24, bucket_size=8)(prompts, 8) == expected


@pytest.mark.hpu(lazy=True)
def test_rows_that_end_at_steps_2_and_6_of_20_stop_there():
    model, prompts = tiny.model(vocab_size=500, eos_token_id=None), tiny.prompts([5, 9])
    first, second = (tiny.generate(model, prompt, 20) for prompt in prompts)
    ends = [first[1], second[5]]
    expected = [tiny.generate(model, prompt, 20, eos_token_id=ends) for prompt in prompts]
    assert list(map(len, expected)) == [2, 6]
    passes, generator = [], Generator(model.to("hpu"), batch_size=2, max_length=32, eos_token_id=ends)
    generator(prompts, 2)  # the first attention of each kind is checked, which waits
    model.register_forward_hook(lambda *_: passes.append(1))
    before = emulator.counts()
    assert generator(prompts, 20) == expected
    assert (emulator.counts() - before).host_syncs == 2  # one check after 8 tokens, and the result
    assert len(passes) == 2 + 7


@pytest.mark.hpu
@pytest.mark.filterwarnings("error:.*HPU graph")
def test_three_prompts_with_four_beams_on_a_card(lazy):
    model, prompts = tiny.model("bloom", num_hidden_layers=1), tiny.prompts([3, 11, 6])
    expected = [tiny.generate(model, prompt, 10, num_beams=4) for prompt in prompts]
    assert expected != [tiny.generate(model, prompt, 10) for prompt in prompts]
    speed_up = graphs(model.to("hpu")) if lazy else CompiledRegions(model.to("hpu"))
    generator = Generator(model, batch_size=2, max_length=32, num_beams=4, speed_up=speed_up.add)
    with torch.inference_mode():
        assert generator(prompts, 10) == expected
        before = emulator.counts()
        assert generator(prompts, 10) == expected
    assert (emulator.counts() - before).compilations == 0


@pytest.mark.hpu(lazy=True)
@pytest.mark.filterwarnings("error:.*HPU graph")
def test_compilations_are_bounded_by_the_buckets_and_a_second_pass_has_none():
    model, prompts = tiny.model(num_hidden_layers=1), tiny.prompts(range(1, 101))
    budgets = [(2, 5, 9)[index % 3] for index in range(100)]
    expected = Generator(model, batch_size=8, max_length=109, bucket_size=1)(prompts, budgets)
    speed_up = graphs(model.to("hpu"))
    generator = Generator(model, batch_size=2, max_length=109, bucket_size=32, speed_up=speed_up.add)
    used = []
    for _ in range(2):
        before = emulator.counts()
        assert generator(prompts, budgets) == expected
        used.append((emulator.counts() - before).compilations)
    assert used[1] == 0
    assert used[0] <= 12 * 4 + 3  # per bucket: prompts, tokens, and moving into the cache; three checks of attention
    assert 2 * 4 + 1 <= speed_up.size <= 3 * 4 + 1  # and one for the search


@pytest.mark.hpu(lazy=True)
@pytest.mark.filterwarnings("ignore:.*HPU graph")
def test_many_shapes_and_a_limit_of_four_graphs():
    model, prompts = tiny.model(num_hidden_layers=1), tiny.prompts(range(1, 51))
    expected = [tiny.generate(model, prompt, 3) for prompt in prompts]
    cache = graphs(model.to("hpu"), limit=4)
    generator = Generator(model, batch_size=1, max_length=53, bucket_size=1, speed_up=cache.add)
    with pytest.warns(UserWarning, match="All 4 HPU graphs are taken"):
        assert generator(prompts, 3) == expected
    assert cache.size == 4


def test_a_finished_row_is_refilled_at_once():
    model, passes = tiny.model(eos_token_id=None), []
    model.register_forward_hook(lambda _, args, output: passes.append((args[0].shape[1], output.logits.shape[1])))
    Generator(model, batch_size=2, max_length=32)(tiny.prompts([4] * 5), [20, 5, 5, 5, 5])
    assert sorted(passes) == [(1, 1)] * 19 + [(32, 1), (32, 4)]  # 4 prompts are read at once, with their last logits


def test_a_sample_depends_on_the_seed_and_not_on_the_batch():
    model, prompts = tiny.model(), [*tiny.prompts(range(1, 12)), [5], [5]]

    def sampled(batch_size, max_length, seed):
        settings = {"do_sample": True, "top_p": 0.9, "temperature": 2.0, "min_new_tokens": 6}
        return Generator(model, batch_size=batch_size, max_length=max_length, seed=seed, **settings)(prompts, 8)

    tokens = sampled(1, 20, seed=1)
    assert tokens == sampled(5, 100, seed=1) != sampled(1, 20, seed=2)
    assert tokens[-1] != tokens[-2]


def test_what_would_give_other_tokens_is_refused():
    with pytest.raises(ValueError, match="beyond the model's context of 160"):
        Generator(tiny.model(), batch_size=1, max_length=161)
    with pytest.raises(ValueError, match="Prompt 1 has 30 tokens and asks for 3 more"):
        Generator(tiny.model(), batch_size=1, max_length=32)(tiny.prompts([2, 30]), 3)
    with torch.device("meta"):
        recurrent = AutoModelForCausalLM.from_config(MambaConfig(num_hidden_layers=1))
    with pytest.raises(ValueError, match="mamba models are not supported"):
        Generator(recurrent, batch_size=1, max_length=8)


@pytest.mark.hpu
def test_a_compiled_step_writes_each_cache_tensor_by_one_index_copy_on_the_whole(monkeypatch):
    """That is the only write which the card's compiler leaves in place."""
    from habana_frameworks.torch.dynamo import compile_backend

    def note_writes(traced, inputs):
        for write in traced.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
            target, value = write.args
            if target.meta["val"].numel() == cache_size:
                writes.append((value.target, value.args[0] is target))
        return stock(traced, inputs)

    model = tiny.model("llama").to("hpu")
    config, writes, stock = model.config, [], compile_backend._as_one_graph
    cache_size = 3 * config.num_key_value_heads * 80 * config.head_dim
    monkeypatch.setattr(compile_backend, "_as_one_graph", note_writes)
    regions = CompiledRegions(torch.nn.Identity())
    Generator(model, batch_size=3, max_length=80, bucket_size=16, speed_up=regions.add, eos_token_id=None)([[3, 4]], 3)
    assert writes == [(torch.ops.aten.index_copy.default, True)] * 2 * config.num_hidden_layers
