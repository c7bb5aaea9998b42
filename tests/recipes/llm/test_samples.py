"""Several answers to a prompt, and the log-probability of each."""

import json
import random
from pathlib import Path

import pytest
import torch

from lightning_hpu import emulator
from lightning_hpu._core.compilation import CompiledRegions
from lightning_hpu._core.graphs import GraphCache
from lightning_hpu_recipes.common.errors import RecipeError
from lightning_hpu_recipes.llm import Generator, cli, decoding
from tests.recipes.llm import tiny
from tests.recipes.tiny import metrics, predictions

SAMPLING = {"do_sample": True, "temperature": 2.0, "top_k": 8, "repetition_penalty": 1.3}
FILE = "--data.predict_file=prompts.jsonl", "--model.max_new_tokens=6", "--data.batch_size=2"


def several(count, **settings):
    return f"--model.generation={json.dumps({'num_return_sequences': count, **settings})}"


def best_beams(model, prompt, budget, **settings):
    """What Transformers returns, without its padding."""
    tokens, ends = torch.tensor([prompt]), settings.get("eos_token_id", [tiny.END])
    rows = model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=budget, **settings)
    rows = rows[:, len(prompt) :].tolist()
    return [row[: next((at + 1 for at, token in enumerate(row) if token in ends), None)] for row in rows]


def tokens_of(results):
    return [[answer.tokens for answer in answers] for answers in results]


def assert_scored_as_by_a_forward_pass(model, prompts, results):
    for prompt, answers in zip(prompts, results, strict=True):
        for tokens, ours in answers:
            assert ours == pytest.approx(tiny.log_probabilities(model, prompt, tokens), abs=1e-4)


@pytest.mark.parametrize("seed", range(6))
def test_the_best_beams_are_those_of_generate(seed):
    draw, model = random.Random(seed), tiny.model(["llama", "bloom"][seed % 2], seed, num_hidden_layers=1)
    settings = {
        "num_beams": (beams := draw.randint(2, 5)),
        "num_return_sequences": draw.randint(2, beams),
        "eos_token_id": [2, 7, 9],
        "early_stopping": [False, True, "never"][seed % 3],
        "length_penalty": draw.choice([0.0, 1.0, 2.0]),
        "repetition_penalty": draw.choice([1.0, 1.5]),
    }
    prompts, budgets = tiny.prompts([3, 20, 1, 7, 9], seed), [8, 1, 8, 3, 8]
    generator = Generator(model, batch_size=2, max_length=32, bucket_size=8, **settings)
    results = generator.answers(prompts, budgets)
    assert tokens_of(results) == [best_beams(model, *pair, **settings) for pair in zip(prompts, budgets, strict=True)]
    assert_scored_as_by_a_forward_pass(model, prompts, results)
    assert generator(prompts, budgets) == [tokens for row in tokens_of(results) for tokens in row]


def test_each_sample_has_its_own_stream_whatever_the_batch_and_the_number_of_samples():
    model, prompts = tiny.model(num_hidden_layers=1), [*tiny.prompts([1, 2, 3, 4, 20]), [5], [5]]

    def sampled(batch_size, count):
        settings = {"num_return_sequences": count, "min_new_tokens": 6, **SAMPLING}
        return Generator(model, batch_size=batch_size, max_length=32, bucket_size=8, **settings).answers(prompts, 9)

    five = tokens_of(results := sampled(3, 5))
    assert_scored_as_by_a_forward_pass(model, prompts, results)
    assert len({tuple(tokens) for row in five for tokens in row}) == 7 * 5
    assert tokens_of(sampled(16, 5)) == five
    for count in (1, 2):
        assert tokens_of(sampled(4, count)) == [row[:count] for row in five]


def test_samples_follow_the_models_distribution_and_share_one_reading_of_their_prompt():
    model, widths = tiny.model(num_hidden_layers=1), []
    expected = model(torch.tensor([[3, 4]])).logits[0, -1].softmax(0)
    model.register_forward_hook(lambda _, args, output: widths.append(args[0].shape[1]))
    tokens = Generator(model, batch_size=64, max_length=8, do_sample=True, num_return_sequences=2000)([[3, 4]], 1)
    shares = torch.tensor(tokens).flatten().bincount(minlength=24) / 2000
    torch.testing.assert_close(shares, expected, atol=0.035, rtol=0)
    assert widths == [32]


@pytest.mark.hpu
@pytest.mark.filterwarnings("error:.*HPU graph", "error:.*runs uncompiled")
@pytest.mark.parametrize("settings", [SAMPLING, {"num_beams": 3}], ids=["samples", "beams"])
def test_a_card_gives_the_same_with_no_more_waits_or_compilations(settings, lazy):
    model, prompts = tiny.model(num_hidden_layers=1), tiny.prompts([3, 11])
    options = {"batch_size": 4, "max_length": 32, "num_return_sequences": 2, "eos_token_id": None, **settings}
    expected = tokens_of(Generator(model, **options).answers(prompts, 8))
    model.to("hpu")
    speed_up = GraphCache(model, training=False, inference=True, limit=32) if lazy else CompiledRegions(model)
    generator = Generator(model, speed_up=speed_up.add, **options)
    generator(prompts, 8)
    before = emulator.counts()
    results = generator.answers(prompts, 8)
    used = emulator.counts() - before
    assert (used.host_syncs, used.compilations) == (2, 0)  # one check, and the results
    assert tokens_of(results) == expected
    assert_scored_as_by_a_forward_pass(tiny.model(num_hidden_layers=1), prompts, results)


@pytest.mark.hpu(lazy=True)
def test_tokens_that_the_card_wrote_past_a_stop_do_not_count():
    model, prompts = tiny.model(num_hidden_layers=1, eos_token_id=None), tiny.prompts([3, 11, 5])
    expected = [[tiny.generate(model, prompt, 3)] for prompt in prompts]
    generator = Generator(model.to("hpu"), batch_size=2, max_length=32, stop=lambda new: 3 if len(new) >= 3 else None)
    results = generator.answers(prompts, 12)
    assert tokens_of(results) == expected
    assert_scored_as_by_a_forward_pass(tiny.model(num_hidden_layers=1), prompts, results)


# The command line


def test_a_line_holds_every_answer_and_all_of_them_are_counted(capsys, monkeypatch):
    model, tokenizer = tiny.save(num_hidden_layers=1)
    texts, expected, settings = ["w1 w2", "w3", "w4 w5 w6"], [], {"num_beams": 3, "num_return_sequences": 2}
    for prompt in map(tokenizer.encode, texts):
        beams = best_beams(model, prompt, 6, **settings)
        expected.append([tiny.described(model, tokenizer, prompt, tokens) for tokens in beams])
    references = [expected[0][0]["prediction"], expected[1][1]["prediction"], "neither"]
    rows = [{"prompt": text, "reference": answer} for text, answer in zip(texts, references, strict=True)]
    Path("prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    counted, count = [], cli._new_tokens
    monkeypatch.setattr(cli, "_new_tokens", lambda records: counted.append(count(records)) or counted[-1])

    tiny.run("predict", *FILE, several(2, num_beams=3), "--data.keep_columns=[reference]", "--model.latency_runs=1")
    assert predictions("out") == [row | each[0] | {"samples": each} for row, each in zip(rows, expected, strict=True)]
    report = metrics("out")
    assert (report["exact_match"], report["exact_match_any"]) == (1 / 3, 2 / 3)
    counts = [sum(sample["new_tokens"] for sample in samples) for samples in expected]
    assert report["latency_new_tokens"] == sum(counts[:2])
    assert sum(counted) == sum(counts)

    tiny.run("predict", "--data.prompt=w3", "--model.max_new_tokens=6", several(2, num_beams=3), folder="single")
    first, second = (sample["prediction"] for sample in expected[1])
    assert f"\n[1 of 2]\n{first}\n\n[2 of 2]\n{second}\n" in capsys.readouterr().out


def test_a_stop_ends_each_sample_and_its_log_probability():
    model, tokenizer = tiny.save(num_hidden_layers=1)
    prompt, stop = tokenizer.encode("w1 w2"), tokenizer.convert_tokens_to_ids("w20")
    options = "--data.prompt=w1 w2", "--model.max_new_tokens=12", several(8, do_sample=True, temperature=5.0)
    seed = tiny.run("predict", *options, "--model.stop=[w20]").datamodule.seed
    settings = {"do_sample": True, "temperature": 5.0, "num_return_sequences": 8, "eos_token_id": [tiny.END, stop]}
    drawn = Generator(model, batch_size=1, max_length=16, seed=seed, **settings)([prompt], 12)
    assert 0 < sum(tokens[-1] == stop for tokens in drawn) < 8
    expected = [tiny.described(model, tokenizer, prompt, tokens) for tokens in drawn]
    expected = [row | {"prediction": row["prediction"].removesuffix("w20")} for row in expected]
    assert predictions("out")[0]["samples"] == expected


def interrupt(monkeypatch, *options, after):
    admit, calls = decoding.Generator._admit, iter(range(after))

    def admit_until_killed(generator):
        if next(calls, None) is None:
            raise OSError("killed")
        admit(generator)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="killed"):
        patch.setattr(decoding.Generator, "_admit", admit_until_killed)
        tiny.run("predict", *options)
    return Path("out/predictions.partial")


def test_a_run_interrupted_amid_a_prompts_samples_gives_the_same_draws(monkeypatch):
    tiny.save(num_hidden_layers=1)
    tiny.write_texts("prompts.jsonl", "prompt", 4)
    options = *FILE, several(3, **SAMPLING)
    tiny.run("predict", *options, "--model.latency_runs=1", "--data.batch_size=7", folder="whole")
    assert 0 < len(interrupt(monkeypatch, *options, after=10).read_text().splitlines()) < 4
    tiny.run("predict", *options, "--resume", "--data.batch_size=5")
    whole, resumed = ([row["samples"] for row in predictions(folder)] for folder in ("whole", "out"))
    assert resumed == [[pytest.approx(sample, abs=1e-3) for sample in row] for row in whole]
    assert metrics("whole")["latency_new_tokens"] == sum(sample["new_tokens"] for sample in whole[0] + whole[1])


def test_results_without_a_log_probability_are_kept_and_named(monkeypatch):
    texts = tiny.write_texts("prompts.jsonl", "prompt", 3)
    expected, earlier = tiny.records(*tiny.save(), texts, 6), {"prompt": texts[1], "prediction": "a", "new_tokens": 1}
    interrupt(monkeypatch, *FILE, after=0).write_text(json.dumps([1, earlier]) + "\n")
    with pytest.warns(UserWarning, match="An earlier release wrote 1 of these results"):
        tiny.run("predict", *FILE, "--resume")
    assert predictions("out") == [expected[0], earlier, expected[2]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([several(2)], "needs `do_sample`"),
        ([several(10**9, do_sample=True)], "is at most 65,536"),
        ([several(2, num_beams=2), "--model.stop=[w1]"], "not offered with beams"),
        ([several(2, do_sample=True), "--data.keep_columns=[samples]"], "writes its own `samples`"),
    ],
)
def test_mistakes_are_named(options, message):
    tiny.save(num_hidden_layers=1)
    Path("prompts.jsonl").write_text('{"prompt": "w1", "samples": 3}\n')
    with pytest.raises(RecipeError, match=message):
        tiny.run("predict", *FILE, *options)
