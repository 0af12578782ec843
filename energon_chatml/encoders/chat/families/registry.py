"""Finding the family of a processor."""

from typing import Any

from ....errors import UserError
from ..templates.template import ChatTemplate
from .base import FamilyOptions, ModelFamily
from .general import GeneralFamily
from .qwen_vl import QwenVL


def find_family(
    processor: Any, template: ChatTemplate, *, family: type[ModelFamily] | None = None, **settings: Any
) -> ModelFamily:
    """The family for `processor`, or the user's own `family`. `settings` are those of `FamilyOptions`."""
    options = FamilyOptions(**settings)
    if family:
        return family(processor, template, options)
    if QwenVL.serves(processor):
        return QwenVL(processor, template, options)
    if options.as_uint8:
        raise UserError(f'pixels="uint8" is for Qwen-VL. Use "float32" with {type(processor).__name__}.')
    return GeneralFamily(processor, template, options)


def media_tokens(processor: Any) -> set[str]:
    """The tokens with which a processor marks media, whatever their spelling."""
    return set()
