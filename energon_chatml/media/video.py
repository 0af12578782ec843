"""Sampling a video file into JPEG frames and their timestamps."""

import math
from dataclasses import dataclass, field
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer

from .containers import damaged, open_container
from .images import MAX_PIXELS, encode_jpeg

DEFAULT_FPS = 2.0
DEFAULT_MAX_FRAMES = 128
_JPEG_QUALITY = 90


@dataclass(frozen=True, slots=True)
class SampledVideo:
    frames: list[bytes] = field(repr=False)
    timestamps_seconds: list[float]


def sample_times(duration_seconds: float, *, fps: float, max_frames: int) -> list[float]:
    """A time every 1/fps seconds or, if those are too many, `max_frames` times spread over the clip."""
    count = max(1, math.ceil(duration_seconds * fps - 1e-6))
    step = 1 / fps if count <= max_frames else duration_seconds / max_frames
    return [index * step for index in range(min(count, max_frames))]


def sample_video(
    source: bytes | Path, *, fps: float = DEFAULT_FPS, max_frames: int = DEFAULT_MAX_FRAMES
) -> SampledVideo:
    """Take the first frame at or after each sample time, upright."""
    with open_container(source, "video") as container:
        stream = container.streams.video[0]
        stream.codec_context.options = {"max_pixels": str(MAX_PIXELS)}
        frame_seconds = 1 / float(stream.average_rate or 25)
        duration_seconds = _duration_seconds(container)
        wanted = sample_times(duration_seconds, fps=fps, max_frames=max_frames)[::-1]
        video = SampledVideo([], [])
        start = time = None
        for index, frame in enumerate(container.decode(stream)):
            time = index * frame_seconds if frame.time is None else frame.time
            start = time if start is None else start
            time -= start
            if wanted and time >= wanted[-1] - frame_seconds / 2:
                video.frames.append(_upright_jpeg(frame))
                video.timestamps_seconds.append(round(time, 6))
                while wanted and time >= wanted[-1] - frame_seconds / 2:
                    wanted.pop()
    if time is None or time < 0.9 * duration_seconds - 1:
        raise damaged("video", f"its frames end at {time or 0:.1f} s of {duration_seconds:.1f} s")
    return video


def _duration_seconds(container: InputContainer) -> float:
    stream = container.streams.video[0]
    if stream.duration and stream.time_base:
        return float(stream.duration * stream.time_base)
    if container.duration:
        return container.duration / av.time_base
    raise damaged("video", "it doesn't state its duration")


def _upright_jpeg(frame: av.VideoFrame) -> bytes:
    pixels = np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))
    return encode_jpeg(pixels, quality=_JPEG_QUALITY)
