"""Any of transformers' architectures in miniature, with random weights."""

import torch
import transformers

# Each is set only where the architecture has such a setting.
_TEXT = {
    **dict.fromkeys(("hidden_size", "n_embd", "intermediate_size", "moe_intermediate_size"), 32),
    **dict.fromkeys(("shared_expert_intermediate_size", "shared_intermediate_size", "ffn_dim"), 32),
    **dict.fromkeys(("intermediate_size_mlp", "word_embed_proj_dim", "attention_hidden_size"), 32),
    **dict.fromkeys(("num_hidden_layers", "num_attention_heads", "num_key_value_heads"), 2),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), 4),
    **dict.fromkeys(("num_experts_per_tok", "moe_k"), 2),
    **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace", "n_groups", "mamba_n_groups"), 1),
    **dict.fromkeys(("head_dim", "global_head_dim", "v_head_dim", "kv_lora_rank", "q_lora_rank"), 16),
    **dict.fromkeys(("qk_rope_head_dim", "qk_nope_head_dim", "hidden_size_per_layer_input"), 16),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim", "mamba_d_state", "ssm_state_size"), 8),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
    **dict.fromkeys(("mamba_n_heads", "mamba_num_heads"), 4),
    **dict.fromkeys(("mamba_d_head", "mamba_head_dim", "mamba_chunk_size", "chunk_size"), 16),
    **dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), 512),
    "mamba_d_ssm": 64,
    "sliding_window": 8,
    "initializer_range": 0.2,
    "pad_token_id": 0,
}
_TOWER = {
    **dict.fromkeys(("hidden_size", "embed_dim", "intermediate_size", "out_hidden_size"), 32),
    **dict.fromkeys(("d_model", "encoder_ffn_dim", "output_dim"), 32),
    **dict.fromkeys(("num_hidden_layers", "depth", "encoder_layers"), 1),
    **dict.fromkeys(("num_attention_heads", "num_heads", "encoder_attention_heads"), 2),
    "deepstack_visual_indexes": [0],
    "fullatt_block_indexes": [0],
}
_LINEAR = {"layer_types": ["linear_attention", "full_attention"]}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3], "partial_rotary_factor": 1.0}
_PARTICULAR = {
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "nemotron_h": {"layers_block_type": ["mamba", "attention"]},
    "qwen3_next": _LINEAR,
    "granitemoehybrid": _LINEAR,
    **{name: {**_LINEAR, "rope_parameters": _MROPE} for name in ("qwen3_5_text", "qwen3_5_moe_text")},
    **{
        f"{name}_text": {"rope_parameters": _MROPE}
        for name in (
            "qwen2_vl",
            "qwen2_5_vl",
            "qwen3_vl",
            "qwen3_vl_moe",
            "glm4v",
            "glm4v_moe",
            "qwen2_5_omni",
        )
    },
}


def miniature_config(model_type, vision=(), **settings):
    whole = transformers.AutoConfig.for_model(model_type)
    parts = {name: part for name in whole.sub_configs if (part := getattr(whole, name, None))}
    if "text_config" not in parts:
        return type(whole)(**_shrunk(whole, _TEXT), **settings)
    sizes = {"text_config": _TEXT, "vision_config": {**_TOWER, **dict(vision)}}
    small = {name: type(part)(**_shrunk(part, sizes.get(name, _TOWER))) for name, part in parts.items()}
    return type(whole)(**small, **settings)


def miniature(model_type, **settings):
    config = miniature_config(model_type, **settings)
    torch.manual_seed(0)
    if "text_config" not in config.sub_configs:
        return transformers.AutoModelForCausalLM.from_config(config).eval()
    if "vision_config" in config.sub_configs:
        return transformers.AutoModelForImageTextToText.from_config(config).eval()
    return transformers.AutoModelForSeq2SeqLM.from_config(config).eval()


def _shrunk(config, sizes):
    present = {*config.to_dict(), *config.attribute_map}
    small = {name: size for name, size in sizes.items() if name in present}
    return {**small, **_PARTICULAR.get(config.model_type, {})}
