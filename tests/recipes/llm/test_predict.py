import json
import warnings
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import lightning_hpu_recipes.llm
from lightning_hpu import emulator
from lightning_hpu._core import config
from lightning_hpu_recipes.common.cli.presets import read_presets
from lightning_hpu_recipes.common.errors import RecipeError
from lightning_hpu_recipes.llm import LLMDataModule, LLMModule, decoding
from tests.models import trainer
from tests.processes import fork_ranks, python
from tests.recipes.llm import tiny
from tests.recipes.tiny import metrics, predictions

FILE = "--data.predict_file=prompts.jsonl", "--model.max_new_tokens=10", "--data.batch_size=2"
LAZY_COLLECTIVES = {"PT_HPU_ENABLE_LAZY_COLLECTIVES": "true"}
PRESETS = read_presets(Path(lightning_hpu_recipes.llm.__file__).with_name("presets.yaml"))


def prepare(kind="llama", count=7, **sizes):
    return tiny.records(*tiny.save(kind, **sizes), tiny.write_texts("prompts.jsonl", "prompt", count), 10)


def predict(module, data, **options):
    batches = trainer(**options).predict(module, data)
    return [record for _, record in sorted(item for batch in batches for item in batch.items())]


def test_a_file_gives_the_text_of_generate_in_input_order():
    expected = prepare()
    tiny.run("predict", *FILE, "--model.latency_runs=1")
    assert predictions("out") == expected
    assert len({row["new_tokens"] for row in expected}) > 1
    report = metrics("out")
    assert report["latency_new_tokens"] == expected[0]["new_tokens"] + expected[1]["new_tokens"]
    assert report["tokens_per_second_per_device"] == report["latency_new_tokens"] / report["latency_seconds"]
    assert "tokens_per_second" in report
    assert sorted(path.name for path in Path("out").glob("predictions.*")) == ["predictions.jsonl"]


@pytest.mark.parametrize("prompt", ["007", "w1: w2", " w3 w4 "])
def test_one_prompt_stays_text_and_its_continuation_is_printed(prompt, capsys):
    expected = tiny.records(*tiny.save(), [prompt], 4, eos_token_id=None)
    tiny.run("predict", f"--data.prompt={prompt}", "--model.max_new_tokens=4", "--model.ignore_eos=true")
    assert f"\n{expected[0]['prediction']}\n" in capsys.readouterr().out
    assert predictions("out") == expected


def test_samples_do_not_depend_on_batch_size_rank_count_or_device():
    greedy, sampling = (
        prepare(),
        '--model.generation={"do_sample": true, "temperature": 2.0, "num_return_sequences": 2}',
    )
    tiny.run("predict", *FILE, sampling, "--data.batch_size=5", folder="one")
    fork_ranks(lambda: bool(tiny.run("predict", *FILE, sampling, accelerator="hpu", folder="two")), ranks=2, lazy=True)
    one, two = ([row["samples"] for row in predictions(folder)] for folder in ("one", "two"))
    assert two == [[pytest.approx(sample, abs=1e-3) for sample in row] for row in one]
    assert [row[0]["prediction"] for row in one] != [row["prediction"] for row in greedy]


def test_an_interrupted_run_continues_with_what_is_left(monkeypatch):
    expected, read, started = prepare(count=9), decoding.Generator._read_ahead, []

    def read_until_killed(generator, waiting):
        started.append(waiting[0].position)
        if len(started) == 7:
            raise OSError("killed")
        read(generator, waiting)

    monkeypatch.setattr(decoding.Generator, "_read_ahead", read_until_killed)
    with pytest.raises(OSError, match="killed"):
        tiny.run("predict", *FILE)
    saved = {json.loads(line)[0] for line in Path("out/predictions.partial").read_text().splitlines()}
    assert len(saved) >= 4
    with pytest.raises(RecipeError, match="max_input_tokens null"):
        tiny.run("predict", *FILE, "--resume", "--data.max_input_tokens=3")

    tiny.run("predict", *FILE, "--resume", "--data.max_input_tokens=null", "--data.batch_size=3")
    assert predictions("out") == expected
    assert sorted(started[7:]) == sorted(set(range(9)) - saved)


def test_a_prompt_beyond_the_context_is_refused_before_the_model_loads_unless_truncated():
    model, tokenizer = tiny.save()
    Path("prompts.txt").write_text("w1\n" + "w2 w3 " * 80)
    weights = Path("tiny/model.safetensors").rename("aside")
    with pytest.raises(RecipeError, match=r"Prompt 2 has 161 tokens.*context of 160.*--data.max_input_tokens"):
        tiny.run("predict", *FILE, "--data.predict_file=prompts.txt")
    weights.rename("tiny/model.safetensors")
    tiny.run("predict", *FILE, "--data.predict_file=prompts.txt", "--data.max_input_tokens=4")
    assert predictions("out")[1]["prediction"] == tiny.records(model, tokenizer, ["w2 w3 w2"], 10)[0]["prediction"]


def test_the_chat_template_stays_whole_around_a_truncated_message():
    tokenizer, text = AutoTokenizer.from_pretrained(tiny.SMOL), "What is the capital of France?"

    def tokens(**options):
        data = LLMDataModule(prompt=text, chat_template=True, tokenizer_name_or_path=tiny.SMOL, **options)
        return data.samples("predict")[0]["input_ids"]

    def templated(content):
        chat = [{"role": "user", "content": content}]
        return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]

    assert tokens() == templated(text)
    assert tokens(max_input_tokens=len(templated(text)) - 3) == templated("What is the capital")
    with pytest.raises(RecipeError, match="leaves no room"):
        tokens(max_input_tokens=5)


@pytest.mark.hpu(lazy=True)
def test_bfloat16_leaves_rotary_frequencies_whole():
    model, _ = tiny.save()
    module = LLMModule("tiny", max_new_tokens=2)
    predict(module, LLMDataModule(prompt="w1"), precision="bf16-true")
    assert module.model.dtype == torch.bfloat16
    assert torch.equal(module.model.model.rotary_emb.inv_freq, model.model.rotary_emb.inv_freq)


# Tensor parallelism


@pytest.mark.parametrize("kind", ["llama", "bloom"])
def test_a_model_split_over_two_cards_gives_the_text_of_generate(kind, lazy):
    expected = prepare(kind, num_hidden_layers=1, tie_word_embeddings=kind == "bloom")

    def run():
        with warnings.catch_warnings(record=True) as caught:
            tiny.run("predict", *FILE, "--model.tensor_parallel=2", accelerator="hpu")
        assert not [warning for warning in caught if "HPU graph" in str(warning.message)]
        return emulator.counts().collectives

    env = (LAZY_COLLECTIVES if lazy else {}) | ({config.VARIABLE: None} if lazy or kind == "llama" else {})
    assert min(fork_ranks(run, ranks=2, lazy=lazy, env=env)) > 3 * 10
    assert predictions("out") == expected


@pytest.mark.slow
def test_four_cpu_ranks_hold_two_split_copies():
    expected = prepare("bloom")
    fork_ranks(lambda: bool(tiny.run("predict", *FILE, "--model.tensor_parallel=2")), ranks=4, cards=0)
    assert predictions("out") == expected


@pytest.mark.slow
def test_smollm2_split_over_two_cards_gives_the_text_of_generate(lazy):
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(tiny.SMOL, dtype="float32"),
        AutoTokenizer.from_pretrained(tiny.SMOL),
    )
    texts = ["DeepSpeed is a machine learning framework", "Paris"]
    expected = tiny.records(model, tokenizer, texts, 4)
    Path("prompts.txt").write_text("\n".join(texts))

    def run():
        module = LLMModule(tiny.SMOL, max_new_tokens=4, bucket_size=8, tensor_parallel=2)
        return predict(module, LLMDataModule(predict_file="prompts.txt"))

    assert fork_ranks(run, ranks=2, lazy=lazy) == [expected, []]


@pytest.mark.parametrize("kind", ["llama", "bloom"])
@pytest.mark.slow
def test_no_rank_holds_the_whole_model_on_its_card_or_in_host_memory(kind):
    sizes = {"hidden_size": 512, "num_attention_heads": 8, "num_key_value_heads": 8, "intermediate_size": 2048}
    sizes = sizes if kind == "llama" else {"hidden_size": 576, "n_head": 8}
    whole = tiny.save(kind, num_hidden_layers=10, **sizes)[0].get_memory_footprint()
    python("-m", "tests.recipes.llm.peak_memory", env={"PT_HPU_LAZY_MODE": "0"})
    for rank in range(2):
        on_card, in_process = json.loads(Path(f"{rank}.json").read_text())
        assert 0.5 < on_card / whole < 0.53
        assert 0.5 < in_process / whole < 0.6  # an emulated card's memory is the process's too


@pytest.mark.parametrize(
    ("command", "options", "message"),
    [
        ("predict", ["--model.tensor_parallel=2"], "needs 2 devices"),
        ("predict", ["--model.tensor_parallel=4", "--trainer.devices=4"], "has 2 key-value heads"),
        ("predict", ["--data.chat_template=true"], "has no chat template"),
        ("predict", ['--model.generation={"top_p": 0.5}'], "applies only to sampling"),
        ("predict", ["--data.prompt=w1"], "not both"),
        ("fit", ["--model.tensor_parallel=2", "--data.max_length=16"], "is for `predict`"),
        ("fit", ["--data.max_length=512"], "512, beyond the model's context of 160"),
    ],
)
def test_mistakes_are_named(command, options, message):
    prepare(count=1)
    tiny.write_texts("train.jsonl", "text", 80)
    with pytest.raises(RecipeError, match=message):
        tiny.run(command, *FILE, "--data.train_file=train.jsonl", *options)


@pytest.mark.parametrize("name", [name for name in PRESETS if name != "demo"])
def test_each_preset_runs_with_a_tiny_model(name):
    tiny.save("bloom")
    tiny.write_texts("train.jsonl", "text", 8)
    is_fit, options = name.endswith("fit"), PRESETS[name].options
    small = ["--model.tensor_parallel=1", "--model.max_new_tokens=3", "--data.batch_size=2", "--trainer.precision=32"]
    if is_fit:
        small += [
            "--trainer.num_nodes=1",
            "--trainer.strategy=auto",
            "--data.train_file=train.jsonl",
            "--data.max_length=16",
        ]
    else:
        tiny.write_texts("prompts.jsonl", options.get("data.prompt_column", "prompt"), 2)
        small += ["--data.predict_file=prompts.jsonl", "--model.fp8_weights=false"]
    tiny.run("fit" if is_fit else "predict", f"--preset={name}", *small)
    assert metrics("out")["preset"] == name
    assert is_fit or PRESETS[name].published.keys() <= metrics("out").keys()
    if name == "llama2-70b-generate":
        assert len(options["data.prompt"].split()) >= options["data.max_input_tokens"] == 128
