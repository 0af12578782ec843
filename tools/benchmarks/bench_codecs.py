"""Our time over that of the library calls alone, where those take most of it. One core.

With TorchCodec and FFmpeg's libraries installed, video sampling is compared with it too.
"""

import array
import importlib.util
import io
import itertools
import tempfile
from functools import partial
from pathlib import Path

import av
import numpy as np
import soundfile
import soxr
import torch
from bench_builder import IndexedDatasetBuilder, add_items, random_items
from bench_convert import write_video
from benchmarking import compare, report
from shards import noise, sound

from energon_chatml import patch
from energon_chatml.media.audio import Recording
from energon_chatml.media.images import encode_jpeg
from energon_chatml.media.video import JPEG_QUALITY, sample_video


def beside(what: str, alone: object, ours: object) -> None:
    least, seconds = compare(alone, ours)
    print(
        f"{what:<44} {1000 * least:8.2f} ms alone, {1000 * seconds:8.2f} ms ours, {seconds / least:.2f}x",
        flush=True,
    )


def needed_packets(path: Path, wanted: set[int]) -> list[bool]:
    """For each packet, whether a wanted frame's packet follows before the next keyframe."""
    with av.open(str(path)) as container:
        packets = [(packet.pts, packet.is_keyframe) for packet in container.demux(video=0) if packet.size]
    needed, is_needed = [], False
    for time, is_keyframe in reversed(packets):
        needed.append(is_needed := is_needed or time in wanted)
        is_needed &= not is_keyframe
    return needed[::-1]


def decode_needed(path: Path, wanted: set[int], needed: list[bool]) -> None:
    """Decodes the frames that the wanted ones may refer to, and stores the wanted ones as JPEG."""
    with av.open(str(path)) as container:
        decoder, stored = container.streams.video[0].codec_context, []
        decoder.thread_count = 1
        for packet in (*itertools.compress(container.demux(video=0), needed), None):
            decoder.skip_frame = "DEFAULT" if packet is None or packet.pts in wanted else "NONREF"
            for frame in decoder.decode(packet):
                if frame.pts in wanted:
                    stored.append(encode_jpeg(frame.to_ndarray(format="rgb24"), quality=JPEG_QUALITY))
    assert len(stored) == len(wanted)


def with_torchcodec(path: Path, seconds: list[float]) -> None:
    from torchcodec.decoders import VideoDecoder

    decoder = VideoDecoder(path, dimension_order="NHWC", num_ffmpeg_threads=1)
    for frame in decoder.get_frames_played_at([time + 1e-4 for time in seconds]).data:
        encode_jpeg(frame.numpy(), quality=JPEG_QUALITY)


def video(scratch: Path) -> None:
    for name, width, height, seconds, codec in (
        ("360p.mp4", 640, 360, 8, "libx264"),
        ("720p.mp4", 1280, 720, 4, "libx264"),
        ("480p.avi", 640, 480, 8, "mpeg4"),
    ):
        write_video(path := scratch / name, width=width, height=height, seconds=seconds, codec=codec)
        times = sample_video(path).timestamps_seconds
        with av.open(str(path)) as container:
            wanted = {round(time / container.streams.video[0].time_base) for time in times}
        beside(
            f"{seconds} s of {name}, {codec}",
            partial(decode_needed, path, wanted, needed_packets(path, wanted)),
            partial(sample_video, path),
        )
        if importlib.util.find_spec("torchcodec"):
            theirs, ours = compare(partial(with_torchcodec, path, times), partial(sample_video, path))
            report("  against TorchCodec", seconds / theirs, seconds / ours, "video s/s")


def audio(scratch: Path) -> None:
    def alone(data: bytes) -> None:
        for _ in range(20):
            samples, rate = soundfile.read(io.BytesIO(data), start=88_200, frames=220_500, dtype="float32")
            soxr.resample((samples[:, 0] + samples[:, 1]) / 2, rate, 32_000)

    def ours(data: bytes) -> None:
        for _ in range(20):
            Recording.open(data).mono(32_000, start=64_000, length=160_000)

    for audio_format in ("WAV", "FLAC"):
        data = sound(noise(10, 44_100, channels=2) / 8, 44_100, audio_format)
        beside(f"20 crops of 5 s from 10 s of {audio_format}", partial(alone, data), partial(ours, data))


def builder(scratch: Path) -> None:
    """The least that a call can do: turn its list into bytes, and note the length."""

    def alone(code: str, items: list[list[int]]) -> None:
        lengths = []
        with open(scratch / "alone.bin", "wb", buffering=1 << 20) as file:

            def add_item(ids: list[int]) -> None:
                file.write(array.array(code, ids))
                lengths.append(len(ids))

            for ids in items:
                add_item(ids)
        (scratch / "alone.bin").unlink()

    for dtype, code in ((np.int32, "i"), (np.uint16, "H")):
        items = random_items(16, 50_257)
        ours = partial(add_items, IndexedDatasetBuilder, scratch / "ours", dtype, items)
        beside(f"add_item, 250,000 of 16 tokens, {dtype.__name__}", partial(alone, code, items), ours)


if __name__ == "__main__":
    torch.set_num_threads(1)
    patch()
    for part in (video, audio, builder):
        with tempfile.TemporaryDirectory() as folder:
            part(Path(folder))
