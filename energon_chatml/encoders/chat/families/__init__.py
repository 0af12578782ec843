"""A `ModelFamily` for each kind of processor."""

from .base import FamilyOptions, ModelFamily, map_pictures
from .image_attention import separate_image_attention
from .registry import find_family, media_tokens

__all__ = [
    "FamilyOptions",
    "ModelFamily",
    "find_family",
    "map_pictures",
    "media_tokens",
    "separate_image_attention",
]
