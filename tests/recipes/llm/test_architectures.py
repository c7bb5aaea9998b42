import copy

import pytest
import torch
from transformers import CONFIG_MAPPING

from lightning_hpu import emulator
from lightning_hpu_recipes.common.errors import RecipeError
from lightning_hpu_recipes.llm import Generator, architecture, loss
from tests.recipes.llm import architectures

OTHERS = "cohere deepseek_v3 gemma3 glm4 gpt_bigcode gpt_neo gptj granite llama4_text olmoe opt stablelm xglm"
KINDS = sorted(
    {*architecture.WITH_WINDOWS, *loss.PLAIN_HEADS, *OTHERS.split()}
    & set(CONFIG_MAPPING) - architecture.NEED_NEWER_TRANSFORMERS
)


def use_static_experts(model):
    """As the recipe does on a card."""
    for config in architecture.configs_of_experts(model):
        config._experts_implementation = architecture.STATIC_EXPERTS


@pytest.mark.parametrize("kind", KINDS)
def test_prompts_and_documents_get_what_they_get_alone(kind, monkeypatch):
    monkeypatch.setattr(loss, "_LEAST_TOKENS", 10)
    ours = copy.deepcopy(reference := architectures.model(kind))
    use_static_experts(ours)
    architectures.check_generation(reference, ours)
    if kind != "bloom":
        architectures.check_packed_loss(reference, ours)


@pytest.mark.hpu
@pytest.mark.parametrize("kind", ["mixtral", "gemma2"])
def test_experts_and_windows_on_a_card_make_the_host_wait_for_nothing(kind, lazy):
    ours = copy.deepcopy(reference := architectures.model(kind)).to("hpu")
    use_static_experts(ours)
    architectures.check_generation(reference, ours)
    architectures.check_packed_loss(reference, ours)
    before = emulator.counts()
    architectures.check_packed_loss(reference, ours)
    assert (emulator.counts() - before).host_syncs == 1  # for the result


def test_chunks_of_logits_give_the_same_gradients(monkeypatch):
    model, tokens, gradients = architectures.model("gemma2"), torch.randint(24, (3, 8)), []
    for limit in (1000, 5):
        monkeypatch.setattr(loss, "_LEAST_TOKENS", limit)
        losses, _ = loss.causal_losses(model, {"input_ids": tokens}, tokens.roll(1))
        gradients.append(torch.autograd.grad(losses.sum(), list(model.parameters())))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["roberta", "mamba", "openai-gpt"])
def test_what_cannot_be_exact_is_refused_by_name(kind):
    with pytest.raises(RecipeError, match=kind):
        Generator(architectures.model(kind), batch_size=1, max_length=8)


def test_positions_that_depend_on_the_length_end_where_that_begins():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [9.0] * 4, "rope_theta": 100.0}
    rope |= {"original_max_position_embeddings": 32}
    model = architectures.model("phi3", rope_parameters=rope, original_max_position_embeddings=32)
    architectures.check_generation(model)
    with pytest.raises(ValueError, match="context of 32"):
        Generator(model, batch_size=1, max_length=33)
