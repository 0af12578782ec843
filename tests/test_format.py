"""Datasets written in format 1 stay readable. tests/format1 must never be written again."""

import json
import shutil
from pathlib import Path

import pytest
from converted import load

FORMAT1 = Path(__file__).parent / "format1"


@pytest.fixture
def stored(tmp_path):
    def samples(sample_type):
        dataset = shutil.copytree(FORMAT1 / sample_type, tmp_path / sample_type)
        recorded = json.loads((dataset / ".nv-meta" / "energon_chatml.json").read_text())
        assert recorded == {"format": 1, "type": sample_type}
        return load(dataset)

    return samples


def colour(image):
    return image.mean((1, 2)).round().tolist()


def test_chats(stored):
    media, text = stored("chat")
    conversation = json.loads(media.conversation)
    assert [part["type"] for part in conversation["conversations"][0]["content"]] == [
        "image",
        "video",
        "audio",
        "text",
    ]
    assert conversation["video_timestamps"] == [[0, 0.5]]
    assert [colour(image) for image in media.imgs] == [[1, 0, 0]]
    assert [[colour(frame) for frame in frames] for frames in media.videos] == [[[0, 0, 1]] * 2]
    assert [(clip.waveform.shape, clip.sampling_rate) for clip in media.audios] == [((1, 800), 8000)]
    assert (json.loads(text.conversation)["text"], text.imgs) == ("Plain text.", [])


def test_captioned_images(stored):
    found = [(sample.id, sample.caption, colour(sample.image)) for sample in stored("captioned-image")]
    assert found == [("first", "A red square.", [1, 0, 0]), ("second", None, [1, 0, 0])]


def test_audio(stored):
    [sample] = stored("audio-text")
    assert (sample.text, sample.sampling_rate, sample.waveform.shape[-1]) == ("A tone.", 8000, 800)
