import io
import os
import pickle
import random
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
import soundfile
import soxr
import torch
from PIL import Image, ImageOps
from shards import jpeg, noise, opened, picture, saved, sound
from webdataset.autodecode import imagehandler, imagespecs

from energon_chatml import NestedImagesHandler
from energon_chatml.errors import DataError
from energon_chatml.media.audio import Recording
from energon_chatml.media.images import Picture
from energon_chatml.media.pickles import load_lists


@pytest.mark.parametrize("spec", imagespecs)
def test_rgb_jpegs_equal_webdatasets_pixels(spec):
    files = [
        saved(picture(67, 45), subsampling=sampling, progressive=progressive)
        for sampling in (0, 1, 2)
        for progressive in (False, True)
    ]
    images = NestedImagesHandler(spec)(".jpgs", pickle.dumps(files))
    [frames] = NestedImagesHandler(spec)("a.videos", pickle.dumps([files]))
    for data, ours in zip(files * 2, images + frames, strict=True):
        expected = imagehandler(spec)("jpg", data)
        assert isinstance(ours, Image.Image if spec.startswith("pil") else type(expected))
        np.testing.assert_array_equal(np.asarray(ours), np.asarray(expected), strict=True)
        assert not isinstance(ours, torch.Tensor) or ours.is_contiguous()


@pytest.mark.parametrize("spec", ["torchrgb", "torchrgb8", "rgb8", "pilrgba"])
def test_memory_is_recycled_only_when_no_view_of_it_is_left(spec):
    files = [jpeg(301, 203, seed) for seed in range(6)]
    kept = [NestedImagesHandler(spec)("jpgs", pickle.dumps([data] * 3))[1] for data in files]
    views = [image if spec == "pilrgba" else image[1:] for image in kept]
    del kept
    NestedImagesHandler(spec)("jpgs", pickle.dumps(files[::-1]))
    for data, view in zip(files, views, strict=True):
        expected = imagehandler(spec)("jpg", data)
        np.testing.assert_array_equal(view, expected if spec == "pilrgba" else expected[1:])


def test_the_handler_leaves_other_parts_alone_and_needs_no_energon():
    code = "import sys, energon_chatml as e; assert e.NestedImagesHandler('pil')('json', b'1') is None;"
    subprocess.run(
        [sys.executable, "-c", code + "assert not {'torch', 'megatron'} & set(sys.modules)"], check=True
    )


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_and_the_header_agrees(orientation, image_format):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = saved(picture(56, 28), image_format, exif=exif)
    ours = Picture.open(data)
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")
    assert (ours.width, ours.height) == expected.size == ((28, 56) if orientation > 4 else (56, 28))
    np.testing.assert_array_equal(ours.pixels(), expected)


@pytest.mark.parametrize(
    ("mode", "image_format"), [("RGBA", "PNG"), ("LA", "PNG"), ("P", "PNG"), ("RGBA", "GIF")]
)
def test_black_text_on_a_transparent_canvas_is_composited_on_white(mode, image_format):
    canvas = Image.new("RGBA", (4, 4), (0, 0, 0, 0))
    canvas.putpixel((1, 1), (0, 0, 0, 255))
    pixels = Picture.open(saved(canvas.convert(mode), image_format)).pixels()
    assert pixels[1, 1].tolist() == [0, 0, 0]
    assert pixels[0, 0].tolist() == [255, 255, 255]


@pytest.mark.parametrize(
    ("mode", "image_format"), [("L", "JPEG"), ("CMYK", "JPEG"), ("P", "GIF"), ("RGB", "BMP")]
)
def test_other_colour_modes_show_what_a_viewer_does(mode, image_format):
    original = picture().convert(mode)
    pixels = Picture.open(saved(original, image_format, quality=98)).pixels()
    assert np.abs(pixels - np.asarray(original.convert("RGB"), int)).mean() < 2


def test_sixteen_bits_are_scaled_not_clipped():
    data = saved(Image.fromarray(np.array([[0, 128 * 257, 65535]], np.uint16)), "PNG")
    assert Picture.open(data).pixels()[0, :, 0].tolist() == [0, 128, 255]


def test_harmless_jpeg_oddities_are_accepted():
    data = jpeg()
    for odd in (data + b"trailing bytes", data.replace(b"\xff\xda", b"\0\0\0\xff\xda", 1)):
        Picture.open(odd).check_whole()
        np.testing.assert_array_equal(Picture.open(odd).pixels(), opened(data))


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "GIF"])
def test_a_cut_image_names_its_position(image_format):
    data = saved(picture(200, 200), image_format)
    cut = data[: len(data) // 2]
    with pytest.raises(DataError, match="part videos: video 2 of 2: frame 1 of 1: the image is cut short"):
        NestedImagesHandler("pil")("videos", pickle.dumps([[data], [cut]]))
    with pytest.raises(DataError):
        Picture.open(cut).check_whole()


def png_header(width, height):
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n\0\0\0\x0d" + header + struct.pack(">I", zlib.crc32(header)) + b"\0\0\0\0IDAT"


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([png_header(60_000, 60_000)], "limit is 175,000,000 pixels"),
        ([png_header(13_300, 13_300)], "13300×13300 pixels; the limit"),
        ([png_header(8000, 8000)] * 100, "the part has 6,400,000,000 pixels"),
        ([np.zeros((1000, 1000, 3), np.float16)] * 5000, "arrays hold over"),
        ([[[[[b""]]]]], "nests more than 4"),
        ([[[b""] * 1000] * 1000] * 1000, "more than 100,000 items"),
    ],
)
def test_limits_refuse_before_allocating(value, message):
    with pytest.raises(DataError, match=message):
        NestedImagesHandler("torchrgb")("jpgs", pickle.dumps(value))


@pytest.mark.parametrize("protocol", range(6))
def test_pickles_of_every_protocol_equal_pickles_own_reading(protocol):
    arrays = [np.arange(24, dtype=dtype).reshape(2, 3, 4) for dtype in ("u1", ">i4", "f2")]
    value = [
        b"\xff\x00",
        "päth",
        [[b"x" * 70_000]],
        [],
        *arrays,
        np.asfortranarray(arrays[0]),
        arrays[0][:, ::2],
    ]
    np.testing.assert_equal(load_lists(pickle.dumps(value, protocol)), value)


@pytest.mark.parametrize("protocol", range(6))
def test_a_pickle_runs_nothing(tmp_path, protocol):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for value in (MakesAFolder(), np.array([MakesAFolder()]), np.array([b"a"], object), {"a": b""}):
        with pytest.raises(DataError, match="only lists, bytes, strings and numeric numpy arrays"):
            load_lists(pickle.dumps([value], protocol))
    assert not (tmp_path / "ran").exists()


def test_mutated_parts_decode_or_raise_a_data_error():
    rng, handler, refused = random.Random(0), NestedImagesHandler("rgb8"), 0
    items = [jpeg(16, 16), saved(picture(8, 8), "PNG"), np.zeros((4, 5, 3), np.uint8)]
    for _ in range(4000):
        data = bytearray(pickle.dumps([rng.choice(items)], rng.randrange(2, 6)))
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(len(data))] = rng.randrange(256)
        try:
            assert all(image.ndim == 3 for image in handler("jpgs", bytes(data)))
        except DataError:
            refused += 1
    assert 1000 < refused < 3900


@pytest.mark.parametrize("audio_format", ["WAV", "FLAC", "MP3", "OGG"])
def test_a_window_equals_that_part_of_the_whole_clip(audio_format):
    data = sound(noise(4, 44100, channels=2), 44100, audio_format)
    whole = soxr.resample(soundfile.read(io.BytesIO(data), dtype="float32")[0].mean(axis=1), 44100, 32000)
    for start in (0, 17, 50_001, 96_000):
        window = Recording.open(data).mono(32000, start=start, length=32000)
        np.testing.assert_allclose(window, whole[start : start + 32000], atol=1e-4)


@pytest.mark.parametrize("audio_format", ["WAV", "FLAC", "MP3", "OGG"])
def test_cut_audio_is_caught(audio_format):
    data = sound(noise(4), audio_format=audio_format)
    Recording.open(data).check_whole()
    with pytest.raises(DataError, match="cut short"):
        Recording.open(data[: len(data) // 2]).check_whole()
