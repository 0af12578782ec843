"""Finding the family of a processor."""

import logging
import re
from typing import TYPE_CHECKING

from ....errors import UserError
from ..templates.template import ChatTemplate
from .base import FamilyOptions, ModelFamily
from .gemma import Gemma3, Gemma4
from .general import GeneralFamily
from .glm import Glm4V, Glm5, Glm46V
from .internvl import InternVL
from .kimi import KimiK25
from .nemotron import NemotronOmni
from .processors import quiet_transformers
from .qwen_omni import Qwen3Omni, Qwen25Omni
from .qwen_vl import Qwen3VL, Qwen25VL, QwenVL
from .tuned import TunedFamily
from .verification import find_difference

if TYPE_CHECKING:
    from transformers import ProcessorMixin

FAMILIES: tuple[type[TunedFamily], ...] = (
    *(QwenVL, Qwen25VL, Qwen3VL, Qwen25Omni, Qwen3Omni),
    *(Glm4V, Glm46V, Glm5),
    *(KimiK25, InternVL, NemotronOmni, Gemma3, Gemma4),
)

_MEDIA_TOKEN_ATTRIBUTE = re.compile(r"(\w*(image|video|vision|audio)\w*|[be]o[ia])_token")
_logger = logging.getLogger("energon_chatml")


def find_family(
    processor: "ProcessorMixin",
    template: ChatTemplate,
    options: FamilyOptions,
    family: type[ModelFamily] | None = None,
) -> ModelFamily:
    """The user's own `family`, or else a fast one that gives the processor's results, or else the general."""
    name = type(processor).__name__
    if family:
        return _users_family(family, processor, template, options)
    reason = "no fast path knows it"
    if tuned := _registered(processor):
        try:
            with quiet_transformers():
                candidate = tuned(processor, template, options)
                if not (difference := find_difference(candidate, template)):
                    return candidate
        except Exception as error:  # a subclass, or another release, may lack anything that we rely on
            difference = f"{type(error).__name__}: {error}"
        reason = f"the fast path of {tuned.__name__} doesn't give its results ({difference})"
    for is_set, option in (
        (options.as_uint8, 'pixels="uint8"'),
        (options.reduces_jpegs, 'jpeg_decoding="reduced"'),
    ):
        if is_set:
            raise UserError(f"{option} can't be used with {name}, because {reason}. Leave the option out.")
    general = GeneralFamily(processor, template, options)
    if tuned:
        _logger.warning("%s is called on every sample, which is slower, because %s.", name, reason)
        general.needs_own_positions, general.has_image_attention = tuned.has_mrope, tuned.has_image_attention
    return general


def media_tokens(processor: "ProcessorMixin") -> set[str]:
    """The tokens with which a processor marks media, whatever their spelling."""
    tuned = _registered(processor)
    named = (value for name, value in vars(processor).items() if _MEDIA_TOKEN_ATTRIBUTE.fullmatch(name))
    return {token for token in named if isinstance(token, str)} | set(tuned.marker_tokens if tuned else ())


def _registered(processor: "ProcessorMixin") -> type[TunedFamily] | None:
    """The family of the processor's class, or of the nearest class that it derives from."""
    names = (base.__name__ for base in type(processor).__mro__)
    return next((family for name in names for family in FAMILIES if name in family.processor_names), None)


def _users_family(
    family: type[ModelFamily], processor: "ProcessorMixin", template: ChatTemplate, options: FamilyOptions
) -> ModelFamily:
    """A user's family may depart from the processor on purpose, so a difference is only a warning."""
    with quiet_transformers():
        built = family(processor, template, options)
        difference = isinstance(built, TunedFamily) and find_difference(built, template)
    if difference:
        _logger.warning("%s departs from %s: %s.", family.__name__, type(processor).__name__, difference)
    return built
