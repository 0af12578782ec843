"""Sampling a video file into JPEG frames and their timestamps, decoding as little of it as we can.

A first pass reads the packets' times and decodes nothing. The second decodes only from the keyframe before
each chosen frame, and leaves out frames on which no other depends. The pixels are those of a full decode.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..storage import ReadablePath
from .containers import damaged, open_container
from .images import MAX_PIXELS, encode_jpeg

if TYPE_CHECKING:
    import av
    from av.container import InputContainer

DEFAULT_FPS = 2.0
DEFAULT_MAX_FRAMES = 128
JPEG_QUALITY = 90
_TIMED_CONTAINERS = ("mov", "matroska", "flv", "mpegts")

#: Takes a video's duration, and returns the times to sample and the time before which all frames must lie.
ChooseTimes = Callable[[float], tuple[list[float], float]]


@dataclass(frozen=True, slots=True)
class SampledVideo:
    frames: list[bytes] = field(repr=False)
    timestamps_seconds: list[float]


class _Packet(NamedTuple):
    time: int  # in the stream's time base
    is_keyframe: bool
    is_shown: bool  # an edit list can hide the frames before a cut


class _Timeline(NamedTuple):
    packets: list[_Packet]  # in the order of decoding
    times: list[int]  # of the frames shown, in order
    seconds: list[float]  # the same, from the first
    duration_seconds: float
    is_exact: bool


def sample_times(duration_seconds: float, *, fps: float, max_frames: int) -> list[float]:
    """A time every 1/fps seconds or, if those are too many, `max_frames` times spread over the clip."""
    count = max(1, math.ceil(duration_seconds * fps - 1e-6))
    step = 1 / fps if count <= max_frames else duration_seconds / max_frames
    return [index * step for index in range(min(count, max_frames))]


def sample_video(
    source: bytes | ReadablePath,
    *,
    fps: float = DEFAULT_FPS,
    max_frames: int = DEFAULT_MAX_FRAMES,
    choose_times: ChooseTimes | None = None,
) -> SampledVideo:
    """Take the frame nearest to each sample time, upright, and no frame twice.

    `choose_times` replaces `fps` and `max_frames`. The timestamps count from the first sample time.
    """
    with open_container(source, "video") as container:
        timeline = _read_timeline(container)
    if choose_times is None:
        wanted, end = sample_times(timeline.duration_seconds, fps=fps, max_frames=max_frames), math.inf
    else:
        wanted, end = choose_times(timeline.duration_seconds)
    last = max(bisect_left(timeline.seconds, end - 1e-6) - 1, 0)
    first = min(bisect_left(timeline.seconds, wanted[0] - 1e-6), last)
    chosen = sorted({min(max(_nearest(timeline.seconds, time), first), last) for time in wanted})
    frames: dict[int, bytes] = {}
    if timeline.is_exact:
        with open_container(source, "video") as container:
            frames = dict(_decode_chosen(container, timeline, chosen))
    if len(frames) < len(chosen):  # also where a keyframe turns out not to stand alone
        with open_container(source, "video") as container:
            frames = dict(_decode_all(container, timeline, chosen))
    if not frames or len(frames) < len(chosen) - 1:  # a codec's last packet may hold no picture
        raise damaged("video", f"only {len(frames)} of {len(chosen)} sampled frames can be decoded")
    indices = sorted(frames)
    timestamps = [round(max(timeline.seconds[index] - wanted[0], 0.0), 6) for index in indices]
    return SampledVideo([frames[index] for index in indices], timestamps)


def video_extent(source: bytes | ReadablePath) -> tuple[float, float]:
    """When the first frame is shown on the file's own clock, and the video's duration, in seconds."""
    with open_container(source, "video") as container:
        timeline = _read_timeline(container)
        return timeline.times[0] * float(container.streams.video[0].time_base or 0), timeline.duration_seconds


def _read_timeline(container: InputContainer) -> _Timeline:
    stream = container.streams.video[0]
    tick = float(stream.time_base or 1)
    frame_seconds = 1 / float(stream.average_rate or 25)
    is_exact = _packets_tell_when_shown(container)
    packets: list[_Packet] = []
    last_packets = {}
    for packet in container.demux():
        if not packet.size:
            continue
        last_packets[packet.stream_index] = packet
        if packet.stream_index == stream.index:
            is_exact = is_exact and packet.pts is not None
            time = packet.pts if is_exact else packet.dts
            if time is None:
                time = packets[-1].time + max(1, round(frame_seconds / tick)) if packets else 0
            packets.append(_Packet(time, packet.is_keyframe, not packet.is_discard))
    times = sorted(packet.time for packet in packets if packet.is_shown)
    if not times:
        raise damaged("video", "it has no frames")
    seconds = [(time - times[0]) * tick for time in times]
    timeline = _Timeline(packets, times, seconds, seconds[-1] + frame_seconds, is_exact)
    _refuse_if_cut(container, timeline, list(last_packets.values()))
    return timeline


def _packets_tell_when_shown(container: InputContainer) -> bool:
    """AVI and bare streams give only the order of decoding, which is enough if no frame is reordered."""
    kind, codec = container.format.name.split(",")[0], container.streams.video[0].codec_context
    if kind == "avi":  # H.264 and HEVC may begin to reorder at any point, without saying so at the start
        return not codec.has_b_frames and codec.name not in ("h264", "hevc")
    return kind in _TIMED_CONTAINERS


def _refuse_if_cut(container: InputContainer, timeline: _Timeline, last_packets: list[av.Packet]) -> None:
    stream = container.streams.video[0]
    stated = (container.duration or 0) / 1e6  # FFmpeg counts it in microseconds
    if container.format.name == "avi":  # FFmpeg shortens a cut AVI's duration to match
        stated = max(stated, stream.frames * float(stream.time_base or 0))
    # The sound may go on after the picture.
    ends = [float((last.pts + (last.duration or 0)) * last.time_base) for last in last_packets if last.pts]
    found = max(timeline.duration_seconds, timeline.times[-1] * float(stream.time_base or 0), *ends)
    if found < 0.95 * stated - 0.25 or any(last.is_corrupt for last in last_packets):
        raise damaged("video", f"it breaks off at {found:.1f} s of {stated:.1f} s")


def _nearest(seconds: list[float], time: float) -> int:
    after = min(bisect_left(seconds, time), len(seconds) - 1)
    return after - 1 if after and time - seconds[after - 1] <= seconds[after] - time + 1e-9 else after


def _needed_packets(packets: list[_Packet], wanted_times: dict[int, int]) -> list[bool]:
    """Each wanted frame's packet and those before it, back to a keyframe that is shown no later than it."""
    needed, earliest = [], math.inf
    for packet in reversed(packets):
        if packet.time in wanted_times:
            earliest = min(earliest, packet.time)
        needed.append(earliest < math.inf)
        if packet.is_keyframe and packet.time <= earliest:
            earliest = math.inf
    return needed[::-1]


def _decoder(container: InputContainer) -> av.VideoCodecContext:
    decoder = container.streams.video[0].codec_context
    decoder.options = {"max_pixels": str(MAX_PIXELS)}
    decoder.thread_count = 1  # each core has a worker of its own
    return decoder


def _decode_chosen(
    container: InputContainer, timeline: _Timeline, chosen: list[int]
) -> Iterator[tuple[int, bytes]]:
    index_of_time = {timeline.times[index]: index for index in chosen}
    needed = _needed_packets(timeline.packets, index_of_time)
    decoder = _decoder(container)
    # HEVC's "non-reference" frames can still be referred to from a higher temporal layer.
    can_skip = decoder.name == "h264"
    packets = (packet for packet in container.demux(video=0) if packet.size)
    for is_needed, next_is_needed, packet in zip(needed, [*needed[1:], False], packets, strict=False):
        if not is_needed:
            continue
        if can_skip:
            decoder.skip_frame = "DEFAULT" if packet.pts in index_of_time else "NONREF"
        frames = decoder.decode(packet)
        if not next_is_needed:
            frames += decoder.decode(None)
            decoder.flush_buffers()
        for frame in frames:
            if frame.pts in index_of_time and not frame.is_corrupt:
                yield index_of_time[frame.pts], _upright_jpeg(frame)


def _decode_all(
    container: InputContainer, timeline: _Timeline, chosen: list[int]
) -> Iterator[tuple[int, bytes]]:
    _decoder(container)
    waiting = chosen[::-1]
    for count, frame in enumerate(container.decode(video=0)):
        index = (
            bisect_left(timeline.times, frame.pts) if timeline.is_exact and frame.pts is not None else count
        )
        if index >= waiting[-1]:
            while waiting and index >= waiting[-1]:
                waiting.pop()
            yield min(index, len(timeline.times) - 1), _upright_jpeg(frame)
            if not waiting:
                return


def _upright_jpeg(frame: av.VideoFrame) -> bytes:
    pixels = np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))
    return encode_jpeg(pixels, quality=JPEG_QUALITY)
