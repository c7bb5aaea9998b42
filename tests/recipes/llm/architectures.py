"""Any causal architecture of Transformers, tiny, and the comparisons that it must pass."""

import inspect
from contextlib import suppress

import torch
from torch.nn import functional as F
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

from lightning_hpu.data import StaticBatch
from lightning_hpu_recipes.llm import Generator, LLMModule
from lightning_hpu_recipes.llm.packing import pack
from tests.recipes.llm import tiny

WINDOW = 6
_SIZES = {
    2: "num_key_value_heads num_experts_per_tok sliding_window_pattern no_rope_layer_interval",
    4: """num_hidden_layers num_layers n_layer n_layers num_attention_heads n_head n_heads num_heads num_experts
        num_local_experts n_routed_experts moe_num_experts rotary_dim qk_rope_head_dim qk_nope_head_dim""",
    1: "n_group topk_group first_k_dense_replace max_window_layers bos_token_id",
    8: "head_dim v_head_dim kv_lora_rank q_lora_rank query_pre_attn_scalar",
    32: """hidden_size n_embd d_model intermediate_size ffn_dim moe_intermediate_size shared_expert_intermediate_size
        word_embed_proj_dim ffn_hidden_size intermediate_size_mlp dff""",
    24: "vocab_size",
    0: "pad_token_id",
    WINDOW: "sliding_window",
}
_SETTINGS = {name: size for size, names in _SIZES.items() for name in names.split()}
_OWN = {
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "window_size": 32},
    "ernie4_5_moe": {"moe_k": 2},
    "dots1": {"n_shared_experts": 1},
    "gemma3n_text": {
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "vocab_size_per_layer_input": 24,
        "hidden_size_per_layer_input": 4,
        "activation_sparsity_pattern": [0.0] * 4,
    },
    "gemma3_text": {"layer_types": ["sliding_attention", "full_attention"] * 2},
    "gemma4_text": {"vocab_size_per_layer_input": 24, "hidden_size_per_layer_input": 4, "global_head_dim": 8},
}


def model(kind, **changes):
    torch.manual_seed(0)
    config_class = CONFIG_MAPPING[kind]
    known = {*vars(config_class()), *inspect.signature(config_class).parameters, "pad_token_id"}
    settings = _SETTINGS | {"use_sliding_window": True, "is_decoder": True, "eos_token_id": 2, "initializer_range": 0.3}
    if "kv_lora_rank" in known:
        settings |= {"num_key_value_heads": 4, "head_dim": 4}
    config = config_class(
        **{name: value for name, value in settings.items() if name in known} | _OWN.get(kind, {}) | changes
    )
    if kind == "gemma3":
        vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        config = config_class(text_config=model("gemma3_text").config.to_dict(), vision_config=vision)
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
