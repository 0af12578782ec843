import contextlib
import gzip
import io
import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from megatron.energon import CaptioningSample
from PIL import Image
from shards import (
    YAMLS,
    chat,
    energon_config,
    jpeg,
    load_samples,
    messages,
    noise,
    opened,
    picture,
    saved,
    sound,
    write_blend,
    write_dataset,
    write_tar,
)
from webdataset.autodecode import imagehandler, imagespecs

import energon_chatml
from energon_chatml import ChatMLSample
from energon_chatml._energon.names import IS_ENERGON_8
from energon_chatml.errors import DataError, UserError

PHOTO, FRAME, WAV = jpeg(), jpeg(32, 24, seed=1), sound(noise(1, channels=2))
PIXELS, FRAME_PIXELS = np.asarray(opened(PHOTO)), np.asarray(opened(FRAME))
TURNS = [{"from": "human", "value": "<image><video>"}, {"from": "gpt", "value": "Both"}]


def foreign(module, **field_map):
    return {"__module__": module, "__class__": "ChatMLWebdataset", "field_map": field_map}


def encoded_with_pyav(container_format, codec, frames, **stream_settings):
    file = io.BytesIO()
    with av.open(file, "w", format=container_format) as container:
        stream = container.add_stream(codec, **stream_settings)
        for frame in [*frames, None]:
            container.mux(stream.encode(frame))
    return file.getvalue()


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    samples = [
        chat("<image><video><audio>", "All", images=[PHOTO], videos=[[FRAME] * 2], audios=[WAV]),
        chat("Hi", "你好"),
    ]
    return write_dataset(tmp_path_factory.mktemp("flavors") / "chats", samples)


@pytest.mark.parametrize("spec", imagespecs)
def test_every_image_spec(dataset, spec):
    full, bare = load_samples(dataset, spec)
    np.testing.assert_array_equal(full.imgs[0], imagehandler(spec)("jpg", PHOTO))
    np.testing.assert_array_equal(full.videos[0][1], imagehandler(spec)("jpg", FRAME))
    assert (full.audios[0].waveform.shape, full.audios[0].sampling_rate) == ((2, 16000), 16000)
    assert (bare.imgs, bare.videos, bare.audios) == ([], [], [])
    assert json.loads(bare.conversation) == {"conversations": messages("Hi", "你好")}


def test_without_a_decoder_media_are_the_stored_bytes(dataset):
    full, _ = load_samples(dataset, None)
    assert (full.imgs, full.videos, full.audios) == ([PHOTO], [[FRAME] * 2], [WAV])


def test_a_blend_with_energons_own_samples(dataset):
    config = energon_config("CaptioningSample", image="jpg", caption="txt")
    write_dataset(dataset.parent / "captions", [{"jpg": PHOTO, "txt": "A caption"}], config)
    samples = load_samples(write_blend(dataset.parent / "blend.yaml", chats=1, captions=1))
    assert [type(sample) for sample in samples] == [ChatMLSample, ChatMLSample, CaptioningSample]
    assert torch.equal(samples[0].imgs[0], samples[2].image)


def test_captioned_images(tmp_path):
    samples = [
        {"png": saved(opened(PHOTO), "PNG"), "txt": "\ufeffOne\r\n"},
        {"jpg": PHOTO, "json": {"id": 7, "caption": "Two"}},
        {"jpg": PHOTO},
    ]
    loaded = load_samples(write_dataset(tmp_path, samples, "captioned_image"), "rgb8")
    assert [(sample.caption, sample.id) for sample in loaded] == [
        ("One", "000000"),
        ("Two", 7),
        (None, "000002"),
    ]
    assert all(np.array_equal(sample.image, PIXELS) for sample in loaded)


def test_audio_with_text(tmp_path):
    silence = av.AudioFrame.from_ndarray(np.zeros((1, 16000), np.float32), format="fltp", layout="mono")
    silence.sample_rate = 16000
    m4a = encoded_with_pyav("mp4", "aac", [silence], rate=16000, layout="mono")
    write_dataset(
        tmp_path, [{"wav": WAV, "txt": "Noise"}, {"m4a": m4a, "json": {"caption": "Quiet"}}], "audio_text"
    )
    loud, quiet = load_samples(tmp_path)
    np.testing.assert_allclose(loud.waveform.T, noise(1, channels=2), atol=1e-4)
    assert (loud.text, quiet.text, quiet.sampling_rate) == ("Noise", "Quiet", 16000)
    assert quiet.waveform.shape[1] == pytest.approx(16000, abs=2048)
    assert load_samples(tmp_path, None)[0].waveform == WAV


FLOAT_FRAME = FRAME_PIXELS.transpose(2, 0, 1).astype(np.float32)
LAYOUTS = {
    "Pai": {
        "jpgs": [PHOTO],
        "videos": [[FRAME]],
        "json": {"conversations": TURNS, "second_per_grid_ts": [0.5]},
    },
    "Pai omni": {
        "jpgs": [PHOTO],
        "mp4s": [[FRAME]],
        "mp3s": [sound(noise(1), audio_format="MP3")],
        "json": TURNS,
    },
    "Bridge arrays": {"jpgs": [PIXELS], "videos": [[FLOAT_FRAME]], "json": TURNS},
    "Bridge stacked floats": {"jpgs": [PIXELS], "videos": [FLOAT_FRAME[None] / 255], "json": TURNS},
    "Mantis": {"jpgs": [saved(opened(PHOTO), "PNG")], "json": TURNS},
    "FlagScale": {"jpgs": ["photo.jpg"], "videos": [["frames/1.jpg"]], "json": TURNS},
}


@pytest.mark.parametrize("own_yaml", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_other_tools_shards(tmp_path, layout, own_yaml):
    parts = {
        name: value if name == "json" else pickle.dumps(value) for name, value in LAYOUTS[layout].items()
    }
    config = "chatml"
    if own_yaml:
        energon_chatml.patch()
        videos = "mp4s" if "mp4s" in parts else "videos"
        config = foreign(
            "megatron_patch.data.energon.chatml",
            imgs="jpgs",
            videos=videos,
            audios="mp3s",
            conversation="json",
        )
    write_dataset(tmp_path, [parts], config)
    (tmp_path / "media/frames").mkdir(parents=True)
    (tmp_path / "media/photo.jpg").write_bytes(PHOTO)
    (tmp_path / "media/frames/1.jpg").write_bytes(FRAME)
    [sample] = load_samples(tmp_path, "rgb8", media_root="media")
    np.testing.assert_array_equal(sample.imgs, [PIXELS])
    np.testing.assert_array_equal(sample.videos, [] if layout == "Mantis" else [[FRAME_PIXELS]])
    assert len(sample.audios) == ("mp3s" in parts)
    assert json.loads(sample.conversation) == parts["json"]


@pytest.mark.parametrize(
    "config",
    [
        "chatml",
        foreign(
            "absent_module",
            imgs="image.png",
            videos="video.mp4",
            audio="audio.wav",
            conversation="conversation.json",
        ),
    ],
)
def test_raw_files_as_in_bridges_tutorials(tmp_path, config):
    energon_chatml.patch()
    frames = [
        av.VideoFrame.from_image(Image.new("RGB", (64, 48), (10 * index, 0, 200))) for index in range(20)
    ]
    video = encoded_with_pyav("mp4", "mpeg4", frames, rate=10, width=64, height=48)
    parts = {
        "image.png": saved(picture(), "PNG"),
        "video.mp4": video,
        "audio.wav": WAV,
        "conversation.json": TURNS,
    }
    [sample] = load_samples(write_dataset(tmp_path, [parts], config), "rgb8")
    np.testing.assert_array_equal(sample.imgs, [picture()])
    np.testing.assert_allclose(
        [frame[9, 9] for frame in sample.videos[0]], [(50 * i, 0, 200) for i in range(4)], atol=8
    )
    assert json.loads(sample.conversation) == {"conversations": TURNS, "video_timestamps": [[0, 0.5, 1, 1.5]]}
    assert len(sample.audios) == 1


def test_swap_red_blue_repairs_pais_shards(tmp_path):
    write_dataset(tmp_path, [chat("Hi", "Ho", images=[PHOTO], videos=[[FRAME]])], "chatml_pai")
    [sample], [encoded] = load_samples(tmp_path, "rgb8"), load_samples(tmp_path, None)
    np.testing.assert_array_equal(sample.videos[0][0], FRAME_PIXELS[..., ::-1])
    np.testing.assert_array_equal([sample.imgs[0], opened(encoded.imgs[0])], [PIXELS[..., ::-1]] * 2)


@pytest.mark.parametrize(
    ("config", "path", "message"),
    [
        ("chatml", "a.jpg", "Set `media_root`"),
        ("chatml_flagscale", "../secret.jpg", "outside media_root"),
        ("chatml_flagscale", "link.jpg", "outside media_root"),
        ("chatml_flagscale", "absent.jpg", "'absent.jpg' can't be read"),
    ],
)
def test_paths_need_a_root_and_stay_inside_it(tmp_path, config, path, message):
    write_dataset(tmp_path, [chat("Hi", "Ho", images=[path])], config)
    (tmp_path / "secret.jpg").write_bytes(PHOTO)
    (tmp_path / "media").mkdir()
    (tmp_path / "media/link.jpg").symlink_to(tmp_path / "secret.jpg")
    with pytest.raises(DataError, match=message):
        load_samples(tmp_path)


def test_a_damaged_part_names_shard_key_part_and_position(tmp_path):
    write_dataset(tmp_path, [chat("Hi", "Ho", images=[PHOTO, PHOTO[:-200]])])
    with pytest.raises(
        DataError, match=r"shard-0\.tar, key 000000: part jpgs: image 2 of 2: the image is cut"
    ):
        load_samples(tmp_path)


@pytest.mark.parametrize("part", ["jpgs", "wavs", "pkl", "meta.pyd", "pth", "pkl.gz"])
def test_no_part_runs_code(tmp_path, part):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    payload = pickle.dumps(MakesAFolder())
    write_dataset(
        tmp_path,
        [{"json": TURNS, part: gzip.compress(payload) if part.endswith("gz") else payload}],
        field_map={"conversation": "json", "imgs": part},
    )
    with contextlib.suppress(DataError):
        load_samples(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_given_field_map_or_sample_loader_wins(tmp_path):
    parts = {"json": {"chat": TURNS}, "left.jpg": PHOTO, "right.jpg": FRAME}
    write_dataset(tmp_path / "mapped", [parts], field_map={"conversation": "json[chat]", "imgs": "right.jpg"})
    write_dataset(tmp_path / "coded", [parts], sample_loader="loader.py", part_filter=["json", "right.jpg"])
    code = (
        "def sample_loader(raw):\n    return dict(conversation=raw['json']['chat'], imgs=[raw['right.jpg']])"
    )
    (tmp_path / "coded/.nv-meta/loader.py").write_text(code)
    for name in ("mapped", "coded"):
        [sample] = load_samples(tmp_path / name, "rgb8")
        assert json.loads(sample.conversation) == TURNS
        np.testing.assert_array_equal(sample.imgs, [FRAME_PIXELS])
    with pytest.raises(UserError, match=r"field_map names \['pictures'\]"):
        load_samples(write_dataset(tmp_path / "wrong", [parts], field_map={"pictures": "jpg"}))


def test_energons_own_commands(tmp_path):
    def energon(*arguments, answers=""):
        command = [Path(sys.executable).with_name("energon"), *arguments, tmp_path]
        result = subprocess.run(command, input=answers, capture_output=True, text=True, check=True)
        assert "Traceback" not in result.stderr
        return result.stdout

    write_tar(tmp_path / "shard.tar", [chat("<image>", "A picture", images=[PHOTO])] * 3)
    energon("prepare", "--non-interactive", "--split-ratio", "1,0,0", "--sample-type", "CrudeWebdataset")
    shutil.copy(YAMLS / "chatml.yaml", tmp_path / ".nv-meta/dataset.yaml")
    assert "ChatMLSample" in energon("info")
    if not IS_ENERGON_8:  # which has no such command
        assert "Skipping empty split part val" in energon("lint")
    assert "A picture" in energon("preview", "--split-parts", "train", answers="n\n")


def test_patch_is_idempotent_and_says_when_megatron_core_is_missing():
    assert energon_chatml.patch() == energon_chatml.patch()
    assert energon_chatml.patch().builder
    code = """
import sys, energon_chatml
assert not {"torch", "megatron"} & set(sys.modules)
sys.modules["megatron.core"] = None
print(energon_chatml.patch())
from megatron.energon import ChatMLWebdataset
"""
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "megatron-core isn't installed" in output


def test_a_json_part_with_nan_as_pandas_writes_it_is_read(tmp_path):
    parts = {"jpg": PHOTO, "json": b'{"caption": "A wall", "similarity": NaN}'}
    [sample] = load_samples(write_dataset(tmp_path, [parts], "captioned_image"))
    assert sample.caption == "A wall"
