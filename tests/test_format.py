"""Datasets written in formats 1 and 2 stay readable. tests/format1 and format2 are never written again."""

import json
import shutil
from pathlib import Path

import pytest
from converted import load

from energon_chatml.conversation import Box, Conversation, Media, Turn, parse_stored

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


def test_format_2(tmp_path):
    dataset = shutil.copytree(FORMAT1.with_name("format2") / "chat", tmp_path / "chat")
    assert json.loads((dataset / ".nv-meta" / "energon_chatml.json").read_text())["format"] == 2
    samples = load(dataset)
    found = [
        parse_stored(
            s.conversation, {Media.IMAGE: len(s.imgs), Media.VIDEO: len(s.videos), Media.AUDIO: len(s.audios)}
        )
        for s in samples
    ]
    ask, answer = Turn("user", ["Q"]), Turn("assistant", ["A"])
    assert found == [
        Conversation([ask, answer], id="plain"),
        Conversation([ask, answer], rejected=[Turn("assistant", ["B"])], meta={"source": "forum"}),
        Conversation([ask, answer], label=False),
        Conversation([ask, Turn("assistant", ["no", "yes"], weight=0.5, part_weights=[0, 1])]),
        Conversation(
            [
                Turn("user", [Media.IMAGE, "<ref-object>"], refs=["tile"]),
                Turn("assistant", ["<bbox>"], boxes=[Box([1, 2, 3, 4])]),
            ]
        ),
        Conversation(document=[Media.IMAGE, "A tile."]),
        Conversation(
            [Turn("user", [Media.VIDEO, "Q"]), answer], video_timestamps=[[0.0]], soundtracks={0: 0}
        ),
    ]
    assert [colour(sample.imgs[0]) for sample in samples[4:6]] == [[0, 0, 1]] * 2
    assert samples[6].audios[0].waveform.shape == (1, 800)
    assert [json.loads(sample.conversation)["text"] for sample in load(dataset, "test")] == ["Held out."]
