"""A tiny config for any architecture of Transformers."""

import inspect

from transformers import CONFIG_MAPPING, PretrainedConfig

_SIZES = {
    0: "pad_token_id",
    1: "n_group topk_group first_k_dense_replace max_window_layers bos_token_id n_groups num_expert_group",
    2: """num_key_value_heads num_experts_per_tok num_experts_per_token sliding_window_pattern no_rope_layer_interval
        encoder_layers decoder_layers num_encoder_layers num_decoder_layers decoder_start_token_id depth depths
        num_block_repeats num_self_attends_per_block attn_layer_period layer_group_size""",
    4: """num_hidden_layers num_layers n_layer n_layers num_attention_heads n_head n_heads num_heads num_experts
        num_local_experts n_routed_experts moe_num_experts rotary_dim qk_rope_head_dim qk_nope_head_dim
        encoder_attention_heads decoder_attention_heads num_encoder_attention_heads num_decoder_attention_heads
        mamba_n_heads linear_num_heads linear_num_key_heads linear_num_value_heads index_n_heads""",
    6: "sliding_window",
    8: """head_dim v_head_dim kv_lora_rank q_lora_rank query_pre_attn_scalar d_kv d_head mamba_d_state state_size
        mamba_chunk_size linear_head_dim linear_key_head_dim linear_value_head_dim""",
    16: "mamba_d_head",
    24: "vocab_size entity_vocab_size",
    32: """hidden_size n_embd d_model intermediate_size ffn_dim moe_intermediate_size shared_expert_intermediate_size
        word_embed_proj_dim ffn_hidden_size intermediate_size_mlp dff d_ff encoder_ffn_dim decoder_ffn_dim
        embedding_size emb_dim dim hidden_dim d_inner d_latents audio_hidden_size""",
    64: "image_size mamba_d_ssm",
}
_SETTINGS = {name: size for size, names in _SIZES.items() for name in names.split()}
_SETTINGS |= {"use_sliding_window": True, "eos_token_id": 2}
_OWN = {
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "window_size": 32},
    "ernie4_5_moe": {"moe_k": 2},
    "dots1": {"n_shared_experts": 1},
    "gemma3n_text": {
        "intermediate_size": 32,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "vocab_size_per_layer_input": 24,
        "hidden_size_per_layer_input": 4,
        "activation_sparsity_pattern": [0.0] * 4,
    },
    "gemma3_text": {"layer_types": ["sliding_attention", "full_attention"] * 2},
    "gemma4_text": {"vocab_size_per_layer_input": 24, "hidden_size_per_layer_input": 4, "global_head_dim": 8},
    "bamba": {"attn_layer_indices": [1]},
    "cvt": {"depth": [1, 2, 3], "embed_dim": [8, 8, 8], "drop_path_rate": [0.0] * 3},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"ffn_hidden_size": 32}},
    "efficientnet": {"width_coefficient": 0.25, "depth_coefficient": 1.0, "hidden_dim": 320},
    "esmc": {"num_key_value_heads": 4},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "hiera": {"embed_dim": 8},
    "jamba": {"attn_layer_offset": 1},
    "kimi_linear": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"head_dim": 16, "chunk_size": 8},
    "neomme": {"head_dim": 16},
    "reformer": {"axial_pos_shape": [3, 4], "axial_pos_embds_dim": [16, 16], "attn_layers": ["local", "lsh"] * 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 6, "attn_layer_offset": 0},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2, "chunk_size": 8},
    "zaya": {"num_experts_per_tok": 1},
    **{kind: {"window_size": 2, "embed_dim": 8} for kind in ("swin", "swinv2", "donut-swin")},
    **{kind: {"hidden_sizes": [64] * 4} for kind in ("convnext", "convnextv2", "regnet", "resnet")},
}


def tiny_config(kind, wishes, **changes):
    """Return the config of this model type. Those of `wishes` that it knows apply to it and to its parts."""
    return _shrunk(CONFIG_MAPPING[kind], wishes, changes)


def _shrunk(config_class, wishes, changes):
    defaults = vars(config_class())
    known = {*defaults, *inspect.signature(config_class).parameters, "pad_token_id"}
    if defaults.get("is_encoder_decoder"):
        known.add("decoder_start_token_id")
    settings = _SETTINGS | wishes
    if "kv_lora_rank" in known:
        settings |= {"num_key_value_heads": 4, "head_dim": 4}
    settings = {name: value for name, value in settings.items() if name in known}
    for name, default in defaults.items():
        if isinstance(default, PretrainedConfig):
            settings[name] = _shrunk(type(default), wishes, {}).to_dict()
        elif "drop" in name and isinstance(default, float):
            settings[name] = 0.0
        elif isinstance(default, list | tuple) and isinstance(settings.get(name), int) and not name.endswith("_id"):
            settings[name] = [settings[name]] * len(default)  # one for each stage
    return config_class(**settings | _OWN.get(config_class.model_type, {}) | changes)
