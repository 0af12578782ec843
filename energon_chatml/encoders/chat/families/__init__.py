"""A `ModelFamily` for each kind of processor."""

from typing import Any

from ....errors import UserError
from ...pretrained import model_config
from ..templates.template import ChatTemplate
from .base import ModelFamily
from .general import GeneralFamily
from .qwen_vl import QwenVL


def find_family(
    processor: Any, template: ChatTemplate, *, as_uint8: bool, tokens_per_second: float | None
) -> ModelFamily:
    if QwenVL.serves(processor):
        config = model_config(processor.tokenizer.name_or_path) or {}
        rate = tokens_per_second or config.get("vision_config", {}).get("tokens_per_second", 2)
        return QwenVL(processor, as_uint8=as_uint8, tokens_per_second=rate)
    if as_uint8:
        raise UserError(f'pixels="uint8" is for Qwen-VL. Use "float32" with {type(processor).__name__}.')
    return GeneralFamily(processor, template)
