"""The sound of a video file, in step with its frames."""

from collections.abc import Callable

import av
import numpy as np

from ..errors import DataError
from ..storage import ReadablePath
from .audio import MAX_SAMPLES, Recording
from .containers import open_container
from .video import video_extent

# Decoding starts this long before the span, since a codec's first frames depend on those before them.
_LEAD_SECONDS = 1.0


def read_soundtrack(
    source: bytes | ReadablePath, span_of: Callable[[float], tuple[float, float] | None]
) -> Recording:
    """`span_of` is given the video's duration, and returns seconds from its first frame, or None for all.

    Where the sound starts late or ends early, the recording is silent.
    """
    first_frame_seconds, duration_seconds = video_extent(source)
    start, end = (first_frame_seconds + time for time in span_of(duration_seconds) or (0, duration_seconds))
    with open_container(source, "video") as container:
        if not container.streams.audio:
            raise DataError(
                "media_mismatch", "the row asks for a soundtrack, but the video has none. Drop that."
            )
        stream = container.streams.audio[0]
        rate, channels = stream.rate, stream.channels
        if (length := round((end - start) * rate)) * channels > MAX_SAMPLES:
            raise DataError(
                "too_large", f"the soundtrack has more than {MAX_SAMPLES:,} samples. Give a span."
            )
        samples = np.zeros((length, channels), np.float32)
        if start > _LEAD_SECONDS:
            container.seek(round((start - _LEAD_SECONDS) * av.time_base))
        to_float = av.AudioResampler(format="fltp", layout=stream.layout, rate=rate)
        place = None
        for frame in container.decode(stream):
            stated = round(((frame.time or 0) - start) * rate)
            # Containers round times, so we follow them only across a real gap.
            if place is None or (frame.time is not None and abs(stated - place) > rate // 20):
                place = stated
            for converted in to_float.resample(frame):
                block = converted.to_ndarray().T
                inside = block[max(-place, 0) : max(length - place, 0)]
                samples[max(place, 0) :][: len(inside)] = inside
                place += len(block)
            if place >= length:
                break
    return Recording(samples, rate, length)
