import math

import pytest
import torch
from torch import nn

from lightning_hpu import emulator
from lightning_hpu._core import bridge
from lightning_hpu.utilities import quantize_to_fp8
from lightning_hpu_recipes.common.errors import RecipeError
from tests.processes import fork_ranks
from tests.recipes import tiny as recipes
from tests.recipes.llm import tiny


@pytest.mark.hpu
@pytest.mark.parametrize("kind", ["llama", "gpt2", "bloom"])
def test_logits_stay_close(kind, lazy):
    model, tokens = tiny.model(kind, initializer_range=0.1), torch.tensor(tiny.prompts([12] * 4))
    expected = model(tokens).logits
    quantize_to_fp8(model, lambda: model(tokens.to("hpu")), torch.float32)
    assert 0.005 < (model(tokens.to("hpu")).logits.cpu() - expected).norm() / expected.norm() < 0.15


@pytest.mark.hpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rows_of_any_size_are_right_whatever_their_neighbours_and_the_host_never_waits(dtype, lazy):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(8192, 64, bias=False), nn.Linear(64, 4))
    rows = torch.randn(26, 8192) * torch.logspace(-12, 12, 26)[:, None]
    rows[::2, 0] *= 1000
    expected = net[0](rows).detach()
    odd = torch.tensor([[0.0], [math.inf], [math.nan]]) * torch.ones(8192)
    quantize_to_fp8(net, dtype=dtype)
    batch, before = torch.cat([rows, odd]).to(dtype).to("hpu"), emulator.counts()
    output = net[0](batch)
    used = emulator.counts() - before
    assert (used.host_syncs, sum(bridge.cpu_fallbacks().values())) == (0, 0)
    assert ((output[:26].cpu().float() - expected).norm(dim=1) < 0.08 * expected.norm(dim=1)).all()
    assert not output[26].any() and not output[27:].isfinite().any()
    torch.testing.assert_close(net[0](batch[3]), output[3], atol=0, rtol=1e-2)


@pytest.mark.hpu
def test_the_wide_model_is_never_whole_on_the_card():
    model = tiny.model(num_hidden_layers=16, hidden_size=128, intermediate_size=128)
    in_bfloat16 = 2 * model.num_parameters()
    quantize_to_fp8(model)
    assert torch.hpu.max_memory_allocated() < 0.6 * in_bfloat16


@pytest.mark.parametrize(("ranks", "is_lazy"), [(1, True), (2, True), (2, False)])
def test_predict_with_graphs_and_a_split_model(ranks, is_lazy):
    model, tokenizer = tiny.save(initializer_range=0.1)
    texts = tiny.write_texts("prompts.jsonl", "prompt", 20, longest=6)
    words = "--data.predict_file=prompts.jsonl", "--model.max_new_tokens=3", f"--model.tensor_parallel={ranks}"
    env = {"PT_HPU_ENABLE_LAZY_COLLECTIVES": "true"}

    def predict():
        tiny.run("predict", "--model.fp8_weights=true", *words, accelerator="hpu")

    fork_ranks(predict, ranks=ranks, lazy=is_lazy, env=env)
    pairs = zip(recipes.predictions("out"), tiny.records(model, tokenizer, texts, 3), strict=True)
    # Rounding decides between a random model's scores.
    assert sum(ours["prediction"] == theirs["prediction"] for ours, theirs in pairs) >= 12


def test_the_cpu_is_refused():
    tiny.save()
    with pytest.raises(RecipeError, match="needs a Gaudi 2"):
        tiny.run("predict", "--model.fp8_weights=true", "--data.prompt=w1")


@pytest.mark.hpu
def test_fit_takes_the_precision():
    tiny.save()
    tiny.write_texts("train.jsonl", "text", 20)
    words = "--data.train_file=train.jsonl", "--data.max_length=16", "--trainer.max_steps=2", "--trainer.precision=fp8"
    tiny.run("fit", *words, accelerator="hpu")
    assert recipes.metrics("out")["precision"] == "fp8"
