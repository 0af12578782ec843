"""The quick reading of a plain JPEG's header gives what Pillow gives."""

import io

import numpy as np
import pytest
from PIL import Image, ImageOps
from shards import picture

from energon_chatml.errors import DataError
from energon_chatml.media.images import Picture


def encoded(mode="RGB", **options):
    file = io.BytesIO()
    picture(53, 31).convert(mode).save(file, "JPEG", **options)
    return file.getvalue()


def turned():
    exif = Image.Exif()
    exif[0x112] = 6
    return exif


def with_segment(data, marker, payload):
    return data[:2] + bytes([0xFF, marker]) + (len(payload) + 2).to_bytes(2, "big") + payload + data[2:]


JPEGS = {
    "baseline": encoded(),
    "progressive": encoded(progressive=True),
    "grey": encoded("L"),
    "cmyk": encoded("CMYK"),
    "rgb": encoded(keep_rgb=True),
    "profile": encoded(icc_profile=b"\xff\xda" * 40_000),
    "exif": encoded(exif=turned()),
    "xmp": encoded(xmp=b'<x tiff:Orientation="8"/>'),
    "exif after a thumbnail": with_segment(encoded(exif=turned()), 0xED, encoded()),
    "padding between segments": encoded()[:2] + b"\xff\xff" + encoded(exif=turned())[2:],
}


@pytest.mark.parametrize("name", JPEGS)
def test_size_and_pixels_equal_pillows(name):
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(JPEGS[name]))).convert("RGB")
    ours = Picture.open(JPEGS[name])
    assert (ours.width, ours.height) == expected.size
    assert np.array_equal(ours.pixels(), expected)


def test_a_damaged_header_gives_a_data_error_or_the_size_of_the_pixels():
    rng, data, decoded = np.random.default_rng(0), JPEGS["baseline"], 0
    header = data.index(b"\xff\xda") + 14
    cases = [data[:end] for end in range(header)]
    for position in rng.integers(2, header, 1500):
        cases.append(data[:position] + rng.bytes(1) + data[position + 1 :])
    for case in cases:
        try:
            image = Picture.open(case)
            assert image.pixels().shape == (image.height, image.width, 3)
            decoded += 1
        except DataError:
            pass
    assert 100 < decoded < len(cases) - header


@pytest.mark.parametrize("progressive", [False, True])
def test_damage_shows_at_an_eighth_exactly_where_it_does_at_full_size(progressive):
    def fails(decode):
        try:
            decode()
        except DataError:
            return True
        return False

    file, rng = io.BytesIO(), np.random.default_rng(0)
    Image.fromarray(rng.integers(0, 256, (90, 130, 3), np.uint8)).save(file, "JPEG", progressive=progressive)
    data, verdicts = file.getvalue(), set()
    for place in rng.integers(700, len(data) - 20, 100):
        for damaged in (
            data[:place],
            data[:place] + data[place + 9 :],
            data[:place] + b"\0" + data[place + 1 :],
        ):
            image = Picture.open(damaged)
            verdicts.add((fails(image.check_decodes), fails(image.pixels)))
    assert verdicts == {(True, True), (False, False)}
