"""A real Qwen2.5-VL processor around a toy vocabulary and a plain ChatML template."""

from collections.abc import Iterable

import transformers

_SPECIAL_TOKENS = [
    "<|im_start|>",
    "<|im_end|>",
    "<|vision_start|>",
    "<|vision_end|>",
    "<|image_pad|>",
    "<|video_pad|>",
]
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}"
    "{% elif part.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>"
    "{% elif part.type == 'video' %}<|vision_start|><|video_pad|><|vision_end|>{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def toy_processor(texts: Iterable[str]) -> transformers.Qwen2_5_VLProcessor:
    """A processor whose vocabulary is learnt from `texts`."""
    tokenizer = transformers.Qwen2Tokenizer().train_new_from_iterator(
        [*texts, "user", "assistant"], vocab_size=400, new_special_tokens=_SPECIAL_TOKENS, show_progress=False
    )
    size = {"shortest_edge": 56 * 56, "longest_edge": 224 * 224}
    return transformers.Qwen2_5_VLProcessor(
        image_processor=transformers.Qwen2VLImageProcessor(size=size),
        video_processor=transformers.Qwen2VLVideoProcessor(size=size),
        tokenizer=tokenizer,
        chat_template=_TEMPLATE,
    )
