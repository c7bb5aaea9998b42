"""The search that T5 and the causal models share, against Transformers' logits processors."""

import pytest
import torch
import transformers
from transformers import GenerationConfig

from lightning_hpu_recipes.common.generation import Settings
from lightning_hpu_recipes.common.generation.scores import constrain, sample


@pytest.mark.parametrize("seed", range(20))
def test_padding_leaves_the_processed_logits_of_an_unpadded_run(seed):
    torch.manual_seed(seed)
    size = 1 + seed % 4
    settings = Settings(
        repetition_penalty=1.7, no_repeat_ngram_size=size, min_new_tokens=3, eos_token_id=(1, 5), suppress_tokens=(7,)
    )
    logits, tokens, length = torch.randn(6, 9), torch.randint(4, (6, 32)), torch.randint(1, 33, (6, 1))
    tokens = torch.where(torch.arange(32) < length, tokens, torch.randint(9, (6, 32)))
    start = (length - torch.randint(6, (6, 1))).clamp(min=1)

    processed = constrain(logits, tokens, length, start, settings)

    for row in range(6):
        theirs = transformers.LogitsProcessorList(
            [
                transformers.RepetitionPenaltyLogitsProcessor(1.7),
                transformers.NoRepeatNGramLogitsProcessor(size),
                transformers.MinNewTokensLengthLogitsProcessor(int(start[row]), 3, [1, 5]),
                transformers.SuppressTokensLogitsProcessor([7]),
            ]
        )
        assert torch.equal(processed[row], theirs(tokens[None, row, : length[row]], logits[None, row])[0])


@pytest.mark.parametrize("top_k", [0, 5, 50])
@pytest.mark.parametrize(("top_p", "min_p"), [(1.0, 0.0), (0.7, 0.0), (0.0, 0.0), (0.95, 0.2)])
def test_evenly_spread_draws_give_the_distribution_of_transformers(top_k, top_p, min_p):
    torch.manual_seed(0)
    logits, draws = torch.randn(1, 12), torch.arange(4000)[:, None] / 4000
    settings = Settings(do_sample=True, temperature=0.8, top_k=top_k, top_p=top_p, min_p=min_p)
    theirs = transformers.LogitsProcessorList(
        [
            transformers.TemperatureLogitsWarper(0.8),
            transformers.TopKLogitsWarper(top_k or 12),
            transformers.TopPLogitsWarper(top_p),
            transformers.MinPLogitsWarper(min_p),
        ]
    )
    expected = theirs(None, logits).softmax(1)[0]

    shares = sample(logits.expand(4000, -1), draws, settings).flatten().bincount(minlength=12) / 4000

    torch.testing.assert_close(shares, expected, atol=5e-4, rtol=0)
    assert torch.equal(shares > 0, expected > 0)


def test_the_highest_draw_picks_no_banned_token():
    logits = torch.tensor([[0.3, 0.1, -torch.inf]])
    assert sample(logits, torch.tensor([[1 - 2**-24]]), Settings(do_sample=True, top_k=0)).item() in (0, 1)


def test_settings_come_from_the_model_unless_overridden():
    config = GenerationConfig(do_sample=True, temperature=0.6, top_p=0.9, eos_token_id=[2, 3], bad_words_ids=[[4]])
    settings = Settings.of(config, temperature=0.3, bad_words_ids=None)
    assert settings == Settings(do_sample=True, temperature=0.3, top_p=0.9, eos_token_id=(2, 3))
    assert Settings.of(config, do_sample=False, bad_words_ids=None) == Settings(eos_token_id=(2, 3))


@pytest.mark.parametrize(
    ("own", "overrides", "message"),
    [
        ({"bad_words_ids": [[4]]}, {}, "from the model's generation config"),
        ({}, {"num_return_sequences": 2}, "num_return_sequences=2` needs `do_sample`"),
        ({}, {"num_return_sequences": 3, "num_beams": 2}, "at least as many beams"),
        ({}, {"num_return_sequences": 0, "do_sample": True}, "whole number from 1"),
        ({}, {"temprature": 2}, "`temprature` is not offered"),
        ({}, {"temperature": 0.5}, "applies only to sampling"),
        ({"do_sample": True}, {"num_beams": 2}, "Sampling within a beam search"),
        ({}, {"do_sample": True, "temperature": 0}, "must be above 0"),
        ({}, {"num_beams": 0}, "whole number from 1"),
    ],
)
def test_what_is_not_offered_is_refused(own, overrides, message):
    with pytest.raises(ValueError, match=message):
        Settings.of(GenerationConfig(**own), **overrides)
