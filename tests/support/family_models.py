"""A tiny model with random weights for each of the processors in `family_processors`."""

import functools

import torch
import transformers
from family_processors import small_processor
from tiny_models import tiny_qwen_vl

_MROPE = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [2, 3, 3]}
_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 32}
_LATENT_ATTENTION = {"num_key_value_heads": 2, "kv_lora_rank": 8, "q_lora_rank": 8, "v_head_dim": 16}
_EXPERTS = {"moe_intermediate_size": 16, "num_experts_per_tok": 2}


@functools.cache
def tiny_model(name):
    processor = small_processor(name)
    torch.manual_seed(0)
    if name.endswith("_vl"):
        return tiny_qwen_vl(processor).eval()
    tokenizer = processor.tokenizer
    text = {
        **_TOWER,
        "vocab_size": len(tokenizer),
        "num_hidden_layers": 2,
        "num_key_value_heads": 1,
        "head_dim": 16,
        "initializer_range": 0.2,
        **{f"{token}_token_id": getattr(tokenizer, f"{token}_token_id") for token in ("bos", "eos", "pad")},
    }
    ids = {
        f"{kind}_token_id": tokenizer.convert_tokens_to_ids(token)
        for kind in ("image", "video", "audio")
        if (token := getattr(processor, f"{kind}_token", None))
    }
    model_class, settings = _BUILDERS[name](text, tokenizer.convert_tokens_to_ids)
    model_class = getattr(transformers, model_class)
    return model_class(model_class.config_class(**{**ids, **settings})).eval()


def _qwen3_5(text, id_of):
    rope = {**_MROPE, "partial_rotary_factor": 1.0}
    linear = {f"linear_{name}": 16 for name in ("key_head_dim", "value_head_dim")}
    return "Qwen3_5ForConditionalGeneration", {
        "text_config": {
            **text,
            **linear,
            "rope_parameters": rope,
            "layer_types": ["linear_attention", "full_attention"],
        },
        "vision_config": _QWEN_TOWER,
        "vision_start_token_id": id_of("<|vision_start|>"),
    }


def _omni(text, id_of, *, third):
    audio = {
        "encoder_layers": 1,
        "encoder_attention_heads": 2,
        "encoder_ffn_dim": 32,
        "d_model": 32,
        "output_dim": 32,
    }
    name = "Qwen3OmniMoe" if third else "Qwen2_5Omni"
    return f"{name}ThinkerForConditionalGeneration", {
        "text_config": {
            **text,
            "rope_parameters": _MROPE,
            **({"num_experts": 2, **_EXPERTS} if third else {}),
        },
        "vision_config": {
            **_QWEN_TOWER,
            "deepstack_visual_indexes" if third else "fullatt_block_indexes": [0],
        },
        "audio_config": {**audio, "downsample_hidden_size": 8, "n_window": 50 if third else 100},
        "position_id_per_seconds": 13 if third else 25,
        "vision_start_token_id": id_of("<|vision_bos|>"),
        "audio_start_token_id": id_of("<|audio_bos|>"),
    }


def _glm_marks(id_of):
    return {
        f"{kind}_{end}_token_id": id_of(f"<|{word}_of_{kind}|>")
        for kind in ("image", "video")
        for end, word in (("start", "begin"), ("end", "end"))
    }


def _glm(text, id_of, *, prefix):
    settings = {"text_config": {**text, "rope_parameters": dict(_MROPE)}, "vision_config": dict(_QWEN_TOWER)}
    return f"{prefix}ForConditionalGeneration", {**settings, **_glm_marks(id_of)}


def _glm5(text, id_of):
    del text["head_dim"]
    text.update(_LATENT_ATTENTION, **_EXPERTS, n_routed_experts=2, qk_nope_head_dim=16, num_hidden_layers=4)
    text.update(linear_head_dim=16, linear_num_heads=2, index_head_dim=16, index_n_heads=2)
    vision = {**_QWEN_TOWER, "projection_intermediate_size": 32}
    return "Glm5NextForConditionalGeneration", {
        "text_config": text,
        "vision_config": vision,
        **_glm_marks(id_of),
    }


def _kimi(text, id_of):
    del text["head_dim"]
    text.update(_LATENT_ATTENTION, model_type="deepseek_v3", qk_rope_head_dim=8, qk_nope_head_dim=8)
    settings = {"text_config": text, "vision_config": dict(_TOWER), "projection_hidden_size": 32}
    return "Kimi_K25ForConditionalGeneration", settings


def _internvl(text, id_of):
    settings = {"text_config": {**text, "model_type": "qwen2"}, "vision_config": {**_TOWER, "image_size": 56}}
    return "InternVLForConditionalGeneration", {**settings, "image_seq_length": 4}


def _nemotron(text, id_of):
    del text["num_hidden_layers"]
    text.update(
        hybrid_override_pattern="M*", mamba_num_heads=4, mamba_head_dim=16, n_groups=1, ssm_state_size=8
    )
    audio = {**_TOWER, "num_mel_bins": 128, "subsampling_conv_channels": 8}
    return "NemotronH_Omni_Reasoning_V3", {
        "text_config": {**text, "chunk_size": 16},
        "vision_config": {**_TOWER, "max_img_size": 1024, "video_temporal_patch_size": 2},
        "audio_config": {**audio, "projection_hidden_size": 32, "projection_bias": False},
        "vision_hidden_size": 32,
        "projector_hidden_size": 32,
    }


def _gemma3(text, id_of):
    return "Gemma3ForConditionalGeneration", {
        "text_config": {**text, "sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]},
        "vision_config": {**_TOWER, "image_size": 56, "patch_size": 14},
        "mm_tokens_per_image": 4,
        "image_token_id": id_of("<image_soft_token>"),
    }


def _gemma4(text, id_of):
    text.update(sliding_window=16, layer_types=["sliding_attention", "full_attention"], global_head_dim=16)
    return "Gemma4ForConditionalGeneration", {
        "text_config": {**text, "use_bidirectional_attention": "vision", "hidden_size_per_layer_input": 0},
        "vision_config": {**_TOWER, "num_key_value_heads": 2, "head_dim": 16, "patch_size": 4},
        "audio_config": {**_TOWER, "output_proj_dims": 32},
    }


_BUILDERS = {
    "qwen3_5": _qwen3_5,
    "qwen2_5_omni": functools.partial(_omni, third=False),
    "qwen3_omni": functools.partial(_omni, third=True),
    "glm4v": functools.partial(_glm, prefix="Glm4v"),
    "glm46v": functools.partial(_glm, prefix="Glm46V"),
    "glm5": _glm5,
    "kimi": _kimi,
    "internvl": _internvl,
    "nemotron": _nemotron,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
}
