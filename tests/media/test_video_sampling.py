"""Sampling skips most of a video. What it returns must be what decoding every frame gives."""

import io

import av
import numpy as np
import pytest
from PIL import Image
from source_files import moving_pictures, write_video

from energon_chatml.errors import DataError
from energon_chatml.media import video
from energon_chatml.media.video import sample_video

CLIPS = {
    "b-frames.mp4": ("libx264", {"x264-params": "keyint=24:bframes=3:b-adapt=0"}),
    "open-gop.mkv": ("libx264", {"x264-params": "keyint=12:open-gop=1:bframes=3:b-adapt=0:scenecut=0"}),
    "refresh.mp4": ("libx264", {"x264-params": "keyint=12:intra-refresh=1"}),
    "b-frames.avi": ("libx264", {"x264-params": "bframes=3:b-adapt=0"}),
    "broadcast.ts": ("libx264", {"g": "15"}),
    "bare.h264": ("libx264", {}),
    "hevc.mp4": ("libx265", {"x265-params": "keyint=16:log-level=none"}),
    "vp9.webm": ("libvpx-vp9", {"g": "20", "cpu-used": "8"}),
    "mpeg4.mp4": ("mpeg4", {"bf": "2"}),
    "mpeg4.avi": ("mpeg4", {}),
    "mpeg4-b-frames.avi": ("mpeg4", {"bf": "2"}),
    "msmpeg4.avi": ("msmpeg4", {}),
}


def every_frame(path):
    with av.open(str(path)) as container:
        return [video._upright_jpeg(frame) for frame in container.decode(video=0)]


@pytest.mark.parametrize("name", CLIPS)
def test_the_frames_are_those_of_a_full_decode(tmp_path, name):
    codec, options = CLIPS[name]
    path = write_video(tmp_path / name, moving_pictures(100), rate=25, codec=codec, options=options)
    frames = every_frame(path)
    for fps, max_frames, expected in [
        (5, 128, range(0, 100, 5)),
        (25 / 23, 128, range(0, 100, 23)),
        (2, 4, [0, 25, 50, 75]),
        (60, 1000, range(100)),
    ]:
        sampled = sample_video(path, fps=fps, max_frames=max_frames)
        assert sampled.timestamps_seconds == pytest.approx([index / 25 for index in expected])
        assert [frames.index(frame) for frame in sampled.frames] == list(expected)


def test_a_long_clip_is_spread_over_the_frame_limit(tmp_path):
    path = write_video(tmp_path / "a.mp4", moving_pictures(200), rate=2)
    assert sample_video(path.read_bytes(), max_frames=8).timestamps_seconds == [12.5 * n for n in range(8)]


def test_a_variable_frame_rate_keeps_its_true_times(tmp_path):
    path = write_video(tmp_path / "a.mkv", moving_pictures(6), times=[0, 1, 2, 11, 28, 30])
    assert sample_video(path, fps=1).timestamps_seconds == [0, 1.1, 2.8, 3]  # the nearest to 0, 1, 2 and 3


@pytest.mark.parametrize("rotation", [0, 90, 180, -90])
def test_colours_and_rotation(tmp_path, rotation):
    pixels = np.zeros((48, 64, 3), np.uint8)
    pixels[:24, :32], pixels[24:, 32:], pixels[:24, 32:] = (250, 20, 20), (20, 20, 250), 255
    path = write_video(tmp_path / "a.mp4", [pixels] * 3, rotation=rotation)
    shown = np.asarray(Image.open(io.BytesIO(sample_video(path).frames[0])), int)
    expected = np.asarray(Image.fromarray(pixels).rotate(rotation, expand=True))
    assert shown.shape == expected.shape
    assert np.abs(shown - expected)[4::32, 4::32].max() <= 6


@pytest.mark.parametrize("name", ["a.mp4", "index-first.mp4", "a.mkv", "a.avi"])
def test_a_cut_file_is_refused(tmp_path, name):
    muxing = {"movflags": "faststart"} if "first" in name else {}
    data = write_video(tmp_path / name, moving_pictures(100), codec="mpeg4", muxing=muxing).read_bytes()
    with pytest.raises(DataError, match="cut short or damaged"):
        sample_video(data[: len(data) * 2 // 3])
