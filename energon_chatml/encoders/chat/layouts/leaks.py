"""Which Hugging Face models keep packed samples apart, judged from their config.json.

Restarting the positions separates samples only in attention layers whose mask transformers builds from those
positions. Linear attention, state-space layers and convolutions carry state from one sample into the next,
and so do older models that build their own mask. Nothing in a config marks all of these, and a later
architecture may mix tokens in a new way. So a model is trusted only if the tests have tried its type.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

Config = Mapping[str, Any]

#: The tests try each of these, in miniature, against its samples run alone. A type must pass under the oldest
#: transformers that we allow too, which is why gpt_oss is missing.
EXACT_MODEL_TYPES = frozenset(
    """
    apertus arcee aya_vision bitnet cohere cohere2 deepseek_v2 deepseek_v3 ernie4_5 ernie4_5_moe exaone4 gemma
    gemma2 gemma3 gemma3_text gemma4 gemma4_text glm glm4 glm46v glm4_moe glm4_moe_lite glm4v glm4v_moe gpt2
    gpt_bigcode gpt_neox granite granitemoe helium hunyuan_v1_dense hunyuan_v1_moe idefics3 internvl kimi_k25
    llama llava llava_next llava_onevision minimax_m2 ministral ministral3 mistral mistral3 mixtral nemotron
    olmo olmo2 olmo3 olmoe phi phi3 phimoe qwen2 qwen2_5_omni qwen2_5_vl qwen2_audio qwen2_moe qwen2_vl qwen3
    qwen3_moe qwen3_omni_moe qwen3_vl qwen3_vl_moe seed_oss smollm3 smolvlm stablelm starcoder2 voxtral
    """.split()  # noqa: SIM905
)
_ATTENTION_LAYERS = frozenset(("full_attention", "sliding_attention"))
_LANGUAGE_MODEL_KEYS = ("thinker_config", "text_config", "llm_config", "language_config")
_STATEFUL_SETTING = re.compile(r"mamba|ssm|conv|linear_|hybrid")


def reason_to_doubt(config: Config) -> str | None:
    """Why packed samples may see each other in this model, or None if they are known not to."""
    for level in _language_model_configs(config):
        if others := set(level.get("layer_types") or ()) - _ATTENTION_LAYERS:
            return f"it has {' and '.join(sorted(others))} layers"
        model_type = level.get("model_type", config.get("model_type"))
        if str(model_type).removesuffix("_text").removesuffix("_thinker") not in EXACT_MODEL_TYPES:
            return f"its model_type, {model_type!r}, is not among those known to keep them apart"
    return None


def reads_boundaries(config: Config) -> bool:
    """Whether the model seems to have layers with a state, whose kernels must be told where to reset it."""
    if reason_to_doubt(config) is None:
        return False
    return any(
        _STATEFUL_SETTING.search(name)
        for level in _language_model_configs(config)
        for name in (*level, *(level.get("layer_types") or ()))
    )


def _language_model_configs(config: Config) -> Iterator[Config]:
    """The config, and those inside it that lead to the language model. A media tower sees no packs."""
    yield config
    for key in _LANGUAGE_MODEL_KEYS:
        if isinstance(config.get(key), Mapping):
            yield from _language_model_configs(config[key])
