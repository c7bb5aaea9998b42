"""Any causal architecture of Transformers, tiny, and the comparisons that it must pass."""

from contextlib import suppress

import torch
from torch.nn import functional as F
from transformers import AutoModelForCausalLM

from lightning_hpu.data import StaticBatch
from lightning_hpu_recipes.llm import Generator, LLMModule
from lightning_hpu_recipes.llm.packing import pack
from tests.recipes.llm import tiny
from tests.tiny_configs import tiny_config


def model(kind, **changes):
    torch.manual_seed(0)
    config = tiny_config(kind, {"is_decoder": True, "initializer_range": 0.3}, **changes)
    with suppress(AttributeError):
        config.final_logit_softcapping = config.final_logit_softcapping and 2.0
    built = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    built.generation_config.update(eos_token_id=None, forced_eos_token_id=None)
    return built


def check_generation(reference, ours=None):
    prompts = tiny.prompts([3, 17, 9, 1, 12])
    with torch.no_grad():
        generator = Generator(ours or reference, batch_size=3, max_length=32, bucket_size=8)
        assert generator(prompts, 10) == [tiny.generate(reference, prompt, 10, do_sample=False) for prompt in prompts]


def check_packed_loss(reference, ours=None):
    documents, module = tiny.prompts([15, 9, 4, 3]), LLMModule()
    module.model = ours or reference
    (row,) = pack(documents, 32)
    data = {name: torch.tensor(row[name])[None].long().to(module.model.device) for name in row if name != "tokens"}
    losses, _ = module.losses(StaticBatch(data, torch.zeros(1), 1, torch.ones(()), 1))
    alone = [torch.tensor(document) for document in documents]
    expected = sum(F.cross_entropy(reference(one[None]).logits[0, :-1], one[1:], reduction="sum") for one in alone)
    torch.testing.assert_close(losses.sum().cpu(), expected, rtol=1e-4, atol=0)
