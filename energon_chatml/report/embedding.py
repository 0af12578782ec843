"""Media as small data: URIs. They are decoded and encoded anew, so the page shows what training sees."""

import base64
import io

import numpy as np
import soundfile
from PIL import Image

from ..encoders.chat.example import MediaItem, Video
from ..media.audio import Recording
from ..media.images import Picture, encode_jpeg

_IMAGE_SIDE, _FRAME_SIDE, _FRAMES = 640, 240, 8
_AUDIO_SECONDS, _AUDIO_RATE = 30, 16000


def embed(item: MediaItem) -> dict[str, object]:
    if isinstance(item, Recording):
        file = io.BytesIO()
        soundfile.write(
            file,
            item.mono(_AUDIO_RATE, length=_AUDIO_SECONDS * _AUDIO_RATE).clip(-1, 1),
            _AUDIO_RATE,
            format="WAV",
        )
        part = f", first {_AUDIO_SECONDS} s" if item.seconds > _AUDIO_SECONDS else ""
        return {
            "audio": _uri("audio/wav", file.getvalue()),
            "label": f"{item.seconds:.1f} s at {item.sampling_rate:,} Hz{part}",
        }
    if isinstance(item, Video):
        count, first = len(item.frames), item.frames[0]
        indexes = np.unique(np.linspace(0, count - 1, _FRAMES).round().astype(int)).tolist()
        frames = [
            (_thumbnail(item.frames[index], _FRAME_SIDE), item.timestamps_seconds[index]) for index in indexes
        ]
        label = f"{len(frames)} of {count} frames, {first.width} × {first.height}"
        return {"frames": frames, "label": label + ", with a soundtrack" * bool(item.soundtrack)}
    return {"image": _thumbnail(item, _IMAGE_SIDE), "label": f"{item.width} × {item.height}"}


def _thumbnail(picture: Picture, side: int) -> str:
    image = Image.fromarray(picture.pixels())
    image.thumbnail((side, side))
    return _uri("image/jpeg", encode_jpeg(np.asarray(image), quality=85))


def _uri(media_type: str, data: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"
