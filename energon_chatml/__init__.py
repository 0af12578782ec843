"""ChatML, captioned-image and audio-text data for Megatron-Energon.

Names are imported on first use, because torch and Energon take seconds to load.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .conversation import Conversation as Conversation
    from .conversation import Turn as Turn
    from .encoders.audio_text import AudioTextTaskEncoder as AudioTextTaskEncoder
    from .encoders.batches import FlatBatch as FlatBatch
    from .encoders.batches import PlannedSample as PlannedSample
    from .encoders.captioned_image import CaptionedImageTaskEncoder as CaptionedImageTaskEncoder
    from .encoders.chat.encoder import ChatMLTaskEncoder as ChatMLTaskEncoder
    from .encoders.chat.example import Example as Example
    from .encoders.chat.families import ModelFamily as ModelFamily
    from .encoders.chat.layouts import Layout as Layout
    from .errors import DataError as DataError
    from .flavors import AudioTextSample as AudioTextSample
    from .flavors import AudioTextWebdataset as AudioTextWebdataset
    from .flavors import CaptionedImageSample as CaptionedImageSample
    from .flavors import CaptionedImageWebdataset as CaptionedImageWebdataset
    from .flavors import ChatMLSample as ChatMLSample
    from .flavors import ChatMLWebdataset as ChatMLWebdataset
    from .loading.loader import build_data_loader as build_data_loader
    from .media.nested import NestedImagesHandler as NestedImagesHandler
    from .patching import patch as patch
    from .planning.cost import CostModel as CostModel
    from .trainers.lightning import EnergonDataModule as EnergonDataModule

_MODULES = {
    "patch": ".patching",
    "NestedImagesHandler": ".media.nested",
    "AudioTextSample": ".flavors",
    "AudioTextWebdataset": ".flavors",
    "CaptionedImageSample": ".flavors",
    "CaptionedImageWebdataset": ".flavors",
    "ChatMLSample": ".flavors",
    "ChatMLWebdataset": ".flavors",
    "ChatMLTaskEncoder": ".encoders.chat.encoder",
    "CaptionedImageTaskEncoder": ".encoders.captioned_image",
    "AudioTextTaskEncoder": ".encoders.audio_text",
    "Example": ".encoders.chat.example",
    "Layout": ".encoders.chat.layouts",
    "ModelFamily": ".encoders.chat.families",
    "Conversation": ".conversation",
    "Turn": ".conversation",
    "DataError": ".errors",
    "PlannedSample": ".encoders.batches",
    "FlatBatch": ".encoders.batches",
    "CostModel": ".planning.cost",
    "build_data_loader": ".loading.loader",
    "EnergonDataModule": ".trainers.lightning",
}
# A star import would fail without Lightning, which is optional.
__all__ = [name for name in _MODULES if name != "EnergonDataModule"]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name], __name__), name)


def __dir__() -> list[str]:
    return sorted(_MODULES)
