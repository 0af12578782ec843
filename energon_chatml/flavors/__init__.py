"""Sample types and the webdataset factories that a dataset.yaml names."""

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
