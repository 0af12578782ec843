"""The processor of each model family, built from transformers' own classes around any vocabulary.

The Gemma, GLM and Qwen-VL templates are the real ones. The others are ChatML, with the family's own marks
for media. Settings are those of the released models, or much smaller with `small`.
"""

import functools

import tokenizers
import transformers
from chat_models import family_tokenizer, template

_CLASS_NAMES = {
    "qwen2_vl": "Qwen2VLProcessor",
    "qwen2_5_vl": "Qwen2_5_VLProcessor",
    "qwen3_vl": "Qwen3VLProcessor",
    "qwen3_5": "Qwen3VLProcessor",
    "qwen2_5_omni": "Qwen2_5OmniProcessor",
    "qwen3_omni": "Qwen3OmniMoeProcessor",
    "glm4v": "Glm4vProcessor",
    "glm46v": "Glm46VProcessor",
    "glm5": "Glm5NextProcessor",
    "kimi": "Kimi_K25Processor",
    "internvl": "InternVLProcessor",
    "nemotron": "NemotronH_Omni_Reasoning_V3Processor",
    "gemma3": "Gemma3Processor",
    "gemma4": "Gemma4Processor",
}
#: Old releases of transformers lack these three. Any other that is missing is an error.
_RECENT = ("glm5", "kimi", "nemotron")
IS_OLD_RELEASE = tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 27)
FAMILIES = [name for name in _CLASS_NAMES if not (IS_OLD_RELEASE and name in _RECENT)]

_HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}


@functools.cache
def small_processor(name):
    """Shared between tests, so it must not be changed."""
    return build_processor(name)


def build_processor(name, *, small=True, vocabulary=None):
    backend = (vocabulary or family_tokenizer("qwen2_5")).backend_tokenizer

    def tokenizer(tokens, eos="<|im_end|>", **named):
        built = transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizers.Tokenizer.from_str(backend.to_str()),
            bos_token="<bos>",
            eos_token=eos,
            pad_token="<pad>",
            extra_special_tokens=named,
            model_input_names=["input_ids", "attention_mask"],
        )
        built.add_tokens(tokens.split(), special_tokens=True)
        return built

    group = "omni" if "omni" in name else next(key for key in _PARTS if name.startswith(key))
    return getattr(transformers, _CLASS_NAMES[name])(**_PARTS[group](name, small, tokenizer))


def _chatml(**marks):
    branches = "".join(f"{{% elif part.type == '{kind}' %}}{mark}" for kind, mark in marks.items())
    return (
        "{% for message in messages %}<|im_start|>{{ message.role }}{{ '\\n' }}"
        "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
        "{% if part.type == 'text' %}{{ part.text }}" + branches + "{% endif %}{% endfor %}{% endif %}"
        "<|im_end|>{{ '\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
    )


def _qwen_pixels(name, small):
    size = {"size": {"shortest_edge": 56 * 56, "longest_edge": 60_000}} if small else {}
    settings = {"patch_size": 16, **_HALVES} if name.startswith("qwen3") else {}
    is_timestamped = name in ("qwen3_vl", "qwen3_5")
    video = transformers.Qwen3VLVideoProcessor if is_timestamped else transformers.Qwen2VLVideoProcessor
    return {
        "image_processor": transformers.Qwen2VLImageProcessor(**settings, **size),
        "video_processor": video(**settings, **size),
    }


def _qwen(name, small, tokenizer):
    templates = {"qwen3_vl": "qwen3_vl", "qwen3_5": "qwen3_5_nothink"}
    return {
        **_qwen_pixels(name, small),
        "tokenizer": tokenizer(
            "<|vision_start|> <|vision_end|> <|image_pad|> <|video_pad|> <think> </think>"
        ),
        "chat_template": template(templates.get(name, "qwen2_5_vl")),
    }


def _omni(name, small, tokenizer):
    ends = {
        f"{kind}_{end}_token": f"<|{kind}_{end}|>" for kind in ("vision", "audio") for end in ("bos", "eos")
    }
    seconds = 10 if small else 300
    return {
        **_qwen_pixels(name, small),
        "feature_extractor": transformers.WhisperFeatureExtractor(feature_size=128, chunk_length=seconds),
        "tokenizer": tokenizer(
            "", image_token="<|IMAGE|>", video_token="<|VIDEO|>", audio_token="<|AUDIO|>", **ends
        ),
        "chat_template": _chatml(
            image="<|vision_bos|><|IMAGE|><|vision_eos|>",
            video="<|vision_bos|><|VIDEO|><|vision_eos|>",
            audio="<|audio_bos|><|AUDIO|><|audio_eos|>",
        ),
    }


def _glm(name, small, tokenizer):
    prefix = _CLASS_NAMES[name].removesuffix("Processor")
    size = (
        {"max_image_tokens": 60}
        if name == "glm5"
        else {"size": {"shortest_edge": 6272, "longest_edge": 99_000}}
    )
    tokens = """[gMASK] <sop> <|system|> <|user|> <|assistant|> <|observation|> <think> </think> <|image|>
        <|video|> <|begin_of_image|> <|end_of_image|> <|begin_of_video|> <|end_of_video|>"""
    return {
        "image_processor": getattr(transformers, f"{prefix}ImageProcessor")(**size if small else {}),
        "video_processor": getattr(transformers, f"{prefix}VideoProcessor")(**size if small else {}),
        "tokenizer": tokenizer(tokens, eos="<|endoftext|>"),
        "chat_template": template("glm5_3_flash"),
    }


def _kimi(name, small, tokenizer):
    size = {"max_patches": 200} if small else {}
    video = "<|kimi_k25_video_placeholder|>"
    return {
        "image_processor": transformers.Kimi_K25ImageProcessor(**size),
        "video_processor": transformers.Kimi_K25VideoProcessor(**size),
        "tokenizer": tokenizer(f"<|media_begin|> <|media_content|> <|media_pad|> <|media_end|> {video}"),
        "chat_template": _chatml(
            image="<|media_begin|>image<|media_content|><|media_pad|><|media_end|>", video=video
        ),
    }


def _internvl(name, small, tokenizer):
    settings = {"size": dict.fromkeys(("height", "width"), 56 if small else 448), **_IMAGENET}
    named = {
        "start_image_token": "<img>",
        "end_image_token": "</img>",
        "context_image_token": "<IMG_CONTEXT>",
    }
    return {
        "image_processor": transformers.GotOcr2ImageProcessor(**settings),
        "video_processor": transformers.InternVLVideoProcessor(**settings),
        "tokenizer": tokenizer("", video_token="<video>", **named),
        "image_seq_length": 4 if small else 256,
        "chat_template": _chatml(image="<IMG_CONTEXT>{{ '\\n' }}", video="<video>{{ '\\n' }}"),
    }


def _nemotron(name, small, tokenizer):
    images = transformers.NemotronH_Omni_Reasoning_V3ImageProcessor(
        **{"min_num_patches": 16, "max_num_patches": 128} if small else {}
    )
    return {
        "image_processor": images,
        "video_processor": transformers.NemotronH_Omni_Reasoning_V3VideoProcessor(
            norm_mean=list(images.image_mean),
            norm_std=list(images.image_std),
            video_target_num_patches=32 if small else 1024,
        ),
        "feature_extractor": transformers.ParakeetFeatureExtractor(feature_size=128),
        "tokenizer": tokenizer("<image> <video> <img> </img> <so_embedding> <so_start> <so_end>"),
        "chat_template": _chatml(image="<image>", video="<video>", audio="<so_embedding>"),
    }


def _gemma3(name, small, tokenizer):
    named = {
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
        "image_token": "<image_soft_token>",
    }
    return {
        "image_processor": transformers.Gemma3ImageProcessor(
            size=dict.fromkeys(("height", "width"), 56 if small else 896)
        ),
        "tokenizer": tokenizer("<start_of_turn> <end_of_turn>", eos="<eos>", **named),
        "image_seq_length": 4 if small else 256,
        "chat_template": template("gemma3"),
    }


def _gemma4(name, small, tokenizer):
    named = {
        "boi_token": "<|image>",
        "eoi_token": "<image|>",
        "boa_token": "<|audio>",
        "eoa_token": "<audio|>",
    }
    size = {"max_soft_tokens": 70, "patch_size": 4} if small else {}
    return {
        "image_processor": transformers.Gemma4ImageProcessor(**size),
        "video_processor": transformers.Gemma4VideoProcessor(**size),
        "feature_extractor": transformers.Gemma4AudioFeatureExtractor(),
        "tokenizer": tokenizer(
            "<|turn> <turn|> <|channel> <channel|>",
            "<eos>",
            image_token="<|image|>",
            audio_token="<|audio|>",
            **named,
        ),
        "chat_template": template("gemma4"),
    }


_PARTS = {
    "qwen": _qwen,
    "omni": _omni,
    "glm": _glm,
    "kimi": _kimi,
    "internvl": _internvl,
    "nemotron": _nemotron,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
}
