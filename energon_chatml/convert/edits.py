"""Doing to a media file what its row asks: taking a span of it, sampling its frames, resizing it."""

import io
import math
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from ..conversation.reading import MediaUse
from ..errors import DataError
from ..media.images import MAX_PIXELS, Picture, encode_jpeg
from ..media.video import JPEG_QUALITY, ChooseTimes, sample_times

if TYPE_CHECKING:
    from ..media.audio import Recording

#: How far a stated time may be from the file's end and still mean that end.
_SLACK_SECONDS = 0.1
_SLACK_OF_WHOLE_SECONDS = 1.0


def span_of(use: MediaUse, file_seconds: float) -> tuple[float, float] | None:
    """The start and end in seconds, or None for the whole file."""
    start, end = use.start_seconds or 0, use.end_seconds
    if use.stated_seconds and use.stated_seconds < file_seconds - _slack(use.stated_seconds):
        if use.stated_loosely:
            raise DataError(
                "media_mismatch",
                f'"duration" is {use.stated_seconds:g}, but the file lasts {file_seconds:.2f} s. To use only '
                'its first seconds, add "offset": 0. To use all of it, add --ignore duration.',
            )
        end = use.stated_seconds
    if end is None:
        end = file_seconds
    if start and abs(end - start - file_seconds) <= _SLACK_SECONDS < end - file_seconds:
        return (
            None  # the file is the span already, and the times are those of the recording that it came from
        )
    if start >= file_seconds or end > file_seconds + _slack(end):
        raise DataError(
            "media_mismatch",
            f"the row asks for seconds {start:g} to {end:g}, but the file lasts {file_seconds:.2f} s. "
            "Give times in seconds, inside the file.",
        )
    return None if not start and end >= file_seconds - 1e-3 else (start, min(end, file_seconds))


def _slack(seconds: float) -> float:
    return _SLACK_OF_WHOLE_SECONDS if float(seconds).is_integer() else _SLACK_SECONDS


def frame_sampling(use: MediaUse, *, fps: float, max_frames: int) -> ChooseTimes:
    """The row's own rate or count wins over the command's. Only a count can pass the command's limit."""

    def choose(video_seconds: float) -> tuple[list[float], float]:
        start, end = span_of(use, video_seconds) or (0, video_seconds)
        limit = min(use.max_frames or max_frames, max_frames)
        times = sample_times(end - start, fps=use.fps or fps, max_frames=limit)
        if count := use.frame_count or (use.min_frames if len(times) < (use.min_frames or 0) else None):
            times = [index * (end - start) / count for index in range(count)]
        return [start + time for time in times], end

    return choose


def cut_audio(recording: "Recording", start_seconds: float = 0, end_seconds: float | None = None) -> bytes:
    """A WAV file of 16 bits if that holds the samples exactly, and otherwise of 24."""
    import soundfile

    rate = recording.sampling_rate
    samples = recording.read(
        round(start_seconds * rate), None if end_seconds is None else round(end_seconds * rate)
    )
    if not len(samples):
        raise DataError("media_mismatch", "the span holds no sample. Make it longer.")
    whole_numbers = (samples * 32768).clip(-32768, 32767).astype(np.int16)
    file = io.BytesIO()
    if np.array_equal(whole_numbers, samples * 32768):
        soundfile.write(file, whole_numbers, rate, "PCM_16", format="WAV")
    else:  # libsndfile would put the time of day into a WAV file of floats
        soundfile.write(file, samples.clip(-1, 1), rate, "PCM_24", format="WAV")
    return file.getvalue()


def resize(picture: Picture, use: MediaUse, *, is_frame: bool) -> bytes | None:
    """The image at the size that the row states, or None if it has that size. Only a frame becomes a JPEG."""
    size = use.size or _size_within(picture, use.min_pixels, use.max_pixels)
    if size == (picture.width, picture.height):
        return None
    if size[0] * size[1] > MAX_PIXELS or (is_frame and max(size) > 65_000):
        raise DataError("too_large", f"the stated size {size} passes {MAX_PIXELS:,} pixels. Lower it.")
    image = Image.fromarray(picture.pixels()).resize(size, Image.Resampling.BICUBIC)
    if is_frame:
        return encode_jpeg(np.asarray(image), quality=JPEG_QUALITY)
    image.save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def _size_within(picture: Picture, min_pixels: int | None, max_pixels: int | None) -> tuple[int, int]:
    width, height = picture.width, picture.height
    if max_pixels and width * height > max_pixels:
        factor = math.sqrt(max_pixels / (width * height))
        return max(1, math.floor(width * factor)), max(1, math.floor(height * factor))
    if min_pixels and width * height < min_pixels:
        factor = math.sqrt(min_pixels / (width * height))
        return math.ceil(width * factor), math.ceil(height * factor)
    return width, height
