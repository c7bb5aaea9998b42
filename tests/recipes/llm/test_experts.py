"""The recipe decodes mixtures of experts in static shapes, whatever the device and the Gaudi config."""

import json
from pathlib import Path

import pytest

from benchmarks.estimates.counting import estimate
from lightning_hpu._core.layers import experts_fixed, experts_kernel
from lightning_hpu_recipes.llm import Generator
from tests.recipes.llm import tiny


def record_calls(monkeypatch, module, name):
    calls, stock = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *given: calls.append(given) or stock(*given))
    return calls


@pytest.mark.hpu(lazy=True)
@pytest.mark.parametrize("is_given_config", [False, True])
def test_predictions_are_those_of_transformers_and_are_replayed(is_given_config, monkeypatch, recwarn):
    model, tokenizer = tiny.save("mixtral")
    texts = tiny.write_texts("prompts.jsonl", "prompt", 3)
    expected = tiny.records(model, tokenizer, texts, 12, eos_token_id=None)
    monkeypatch.delenv("LIGHTNING_HPU_GAUDI_CONFIG")
    if is_given_config:
        monkeypatch.setenv("LIGHTNING_HPU_GAUDI_CONFIG", json.dumps({"use_hpu_graphs": "inference"}))
    fixed, fused = record_calls(monkeypatch, experts_fixed, "forward"), record_calls(monkeypatch, experts_kernel, "run")
    options = "--data.predict_file=prompts.jsonl", "--model.max_new_tokens=12", "--model.ignore_eos=true"
    tiny.run("predict", *options, "--trainer.precision=32-true", accelerator="hpu")
    rows = [json.loads(line) for line in Path("out/predictions.jsonl").read_text().splitlines()]
    assert [row["prediction"] for row in rows] == [row["prediction"] for row in expected]
    # Both layers run as Python for a trial and a capture, of the prompts and of the step.
    assert (len(fixed), len(fused)) == ((8, 0) if is_given_config else (0, 8))
    assert not [warning for warning in recwarn if "replayed" in str(warning.message)]


def test_off_the_card_only_the_steps_of_decoding_leave_the_implementation_of_transformers(monkeypatch):
    model, prompts = tiny.model("mixtral"), tiny.prompts([5])
    expected, own = tiny.generate(model, prompts[0], 4, eos_token_id=None), model.config._experts_implementation
    calls = record_calls(monkeypatch, experts_fixed, "forward")
    assert Generator(model, batch_size=1, max_length=16, eos_token_id=None)(prompts, 4) == [expected]
    assert ([len(tokens) for _, tokens, *_ in calls], model.config._experts_implementation) == ([1] * 6, own)


@pytest.mark.slow
def test_an_estimate_counts_the_kernel_where_the_run_would_be_compiled():
    def flops(**switches):
        options = "--model.model_name_or_path=tiny", "--data.prompt=w1", "--model.max_new_tokens=1"
        variables = {"LIGHTNING_HPU_GAUDI_CONFIG": json.dumps({"use_fused_experts": True, **switches})}
        return estimate("lightning_hpu_recipes.llm", "predict", *options, PT_HPU_LAZY_MODE="0", **variables).work.flops

    tiny.save("mixtral")
    layers, padded_prompt, not_chosen, one_expert = 2, 32, 8 - 2, 3 * 32 * 32
    assert flops() - flops(torch_compile=True) == 2 * layers * padded_prompt * not_chosen * one_expert
