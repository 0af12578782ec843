"""Sample types and the webdataset factories that a dataset.yaml names."""

import megatron.energon

from .audio_text import AudioTextSample, AudioTextWebdataset
from .captioned_image import CaptionedImageSample, CaptionedImageWebdataset
from .chatml import ChatMLSample, ChatMLWebdataset

__all__ = [
    "AudioTextSample",
    "AudioTextWebdataset",
    "CaptionedImageSample",
    "CaptionedImageWebdataset",
    "ChatMLSample",
    "ChatMLWebdataset",
]


def register_flavors() -> tuple[str, ...]:
    for name in __all__:
        setattr(megatron.energon, name, globals()[name])
    return tuple(__all__)
