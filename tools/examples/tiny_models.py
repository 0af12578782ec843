"""Models small enough to train on a CPU, with random weights. The examples use them in place of real ones."""

import transformers
from transformers import PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin


def tiny_qwen_vl(processor: ProcessorMixin) -> PreTrainedModel:
    """The Qwen2-VL, Qwen2.5-VL or Qwen3-VL that matches `processor`."""
    family = type(processor).__name__.removesuffix("Processor")
    rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [2, 3, 3]}
    vision = {
        "Qwen2VL": {"embed_dim": 32},
        "Qwen2_5_VL": {
            "intermediate_size": 32,
            "out_hidden_size": 32,
            "fullatt_block_indexes": [0],
            "tokens_per_second": 2,
        },
        "Qwen3VL": {"intermediate_size": 32, "out_hidden_size": 32, "deepstack_visual_indexes": [0]},
    }[family]
    config = getattr(transformers, f"{family}Config")(
        text_config={**_text_settings(processor.tokenizer), "rope_parameters": rope},
        vision_config={"depth": 1, "hidden_size": 32, "num_heads": 2, **vision},
        image_token_id=processor.image_token_id,
        video_token_id=processor.video_token_id,
        vision_start_token_id=processor.tokenizer.convert_tokens_to_ids("<|vision_start|>"),
        vision_end_token_id=processor.tokenizer.convert_tokens_to_ids("<|vision_end|>"),
    )
    return getattr(transformers, f"{family}ForConditionalGeneration")(config)


def tiny_language_model(tokenizer: PreTrainedTokenizerBase) -> PreTrainedModel:
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**_text_settings(tokenizer)))


def tiny_clip(tokenizer: PreTrainedTokenizerBase, image_size: int) -> PreTrainedModel:
    tower = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    ends = {
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id or tokenizer.sep_token_id,
    }
    config = transformers.CLIPConfig(
        text_config={**tower, **ends, "vocab_size": len(tokenizer)},
        vision_config={**tower, "image_size": image_size},
        projection_dim=16,
    )
    return transformers.CLIPModel(config)


def _text_settings(tokenizer: PreTrainedTokenizerBase) -> dict[str, int]:
    return {
        "vocab_size": len(tokenizer),
        "hidden_size": 32,
        "head_dim": 16,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "initializer_range": 0.2,
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
    }
