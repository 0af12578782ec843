"""Fuzz one of our parsers with atheris: python tools/fuzz.py nested|dialects|images|zip [SECONDS]

Anything but a result or a refusal is a finding, and so is an input that takes 10 s or 4 GB.
"""

import contextlib
import io
import json
import os
import pickle
import sys
import tempfile
import warnings
import zipfile
from pathlib import Path

import atheris
import msgspec
import numpy as np
from PIL import Image

with atheris.instrument_imports(include=["energon_chatml"]):
    from energon_chatml import NestedImagesHandler
    from energon_chatml.conversation import parse_row, parse_stored
    from energon_chatml.convert.columns import SAMPLE_TYPES, Columns
    from energon_chatml.convert.drafts import Drafter
    from energon_chatml.errors import DataError, UserError
    from energon_chatml.media.images import Picture
    from energon_chatml.storage.archives import ArchivePath

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests/support"))
from shards import jpeg, messages, picture, saved

CASES = Path(__file__).resolve().parents[1] / "tests/convert/cases"


def nested(data: bytes) -> None:
    for part in ("jpgs", "videos"):
        with contextlib.suppress(DataError):
            NestedImagesHandler("rgb8")(part, data)


def dialects(data: bytes) -> None:
    try:
        row = msgspec.json.decode(data)
    except (ValueError, RecursionError):
        return
    with contextlib.suppress(DataError):
        parse_stored(data, dict.fromkeys(("image", "video"), 1))
    for sample_type in SAMPLE_TYPES:
        with contextlib.suppress(DataError):
            Drafter(Columns({}), None, sample_type)(msgspec.json.decode(data))
    try:
        conversation, references = parse_row(row)
    except DataError:
        return
    parse_stored(conversation.to_json(), {kind: len(found) for kind, found in references.items()})


def images(data: bytes) -> None:
    with contextlib.suppress(DataError):
        image = Picture.open(data)
        if image.width * image.height < 1 << 22:
            assert image.pixels().shape == (image.height, image.width, 3)


def archive(data: bytes) -> None:
    Path("../archive.zip").write_bytes(data)
    top = ArchivePath(key="", archive=Path("../archive.zip"), stamp=str(hash(data)))
    with contextlib.suppress(UserError):
        for name in top.list_files(recursive=True):
            with contextlib.suppress(OSError):
                (top / name).read_if_small(1 << 24)
            with contextlib.suppress(OSError):
                (top / name).read_range(1, 100)


def zipped(method: int) -> bytes:
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", method) as file:
        file.writestr("a/é.txt", "x" * 50)
        with file.open("b.txt", "w", force_zip64=True) as member:
            member.write(b"y")
    return buffer.getvalue()


def seeds(target: str) -> list[bytes]:
    if target == "nested":
        values = (
            [jpeg(8, 8)],
            [[jpeg(8, 8), "a.jpg"]],
            [np.zeros((2, 5, 3), np.uint8), np.ones((1, 3, 2, 5), np.float32)],
        )
        return [pickle.dumps(value, protocol) for value in values for protocol in (0, 2, 4, 5)]
    if target == "zip":
        return [*map(zipped, (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA))]
    if target == "images":
        exif = Image.Exif()
        exif[0x0112] = 6
        formats = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM")
        pictures = [picture(9, 5).convert(mode) for mode in ("RGB", "L")]
        # A JPEG with no EXIF has its header read by our own code.
        plain = [saved(one, "JPEG", progressive=flag) for one in pictures for flag in (False, True)]
        return plain + [saved(one, name, exif=exif) for name in formats for one in pictures]
    call = {
        "role": "assistant",
        "weight": 0,
        "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{}"}}],
    }
    parts = [{"type": "image_url", "image_url": {"url": "a"}}, {"type": "text", "value": "<video>"}]
    rows = [
        {
            "messages": [*messages(parts), call, {"role": "tool", "content": [1]}],
            "tools": "[{}]",
            "video": ["1.jpg"],
        },
        {
            "conversations": {"from": ["human", "function_call"], "value": ["<image>", '{"name":"f"}']},
            "images": ["a"],
        },
        {
            "instruction": "a",
            "input": 1,
            "output": "b",
            "history": [["c", "d"]],
            "system": "e",
            "video_timestamps": [[1]],
        },
        {"prompt": messages("a"), "completion": messages("a", "b"), "text": "c", "second_per_grid_ts": [0.5]},
    ]
    cases = [line for path in CASES.glob("*.jsonl") for line in path.read_bytes().splitlines()]
    return [json.dumps(row).encode() for row in rows] + sorted(cases)


def main(target: str, seconds: str = "180") -> None:
    warnings.simplefilter("ignore")
    (corpus := Path(tempfile.mkdtemp(prefix="fuzz-"), "corpus")).mkdir()
    os.chdir(corpus)  # findings are written here too
    print(f"Corpus and findings: {corpus}")
    for number, seed in enumerate(seeds(target)):
        Path(str(number)).write_bytes(seed)
    limits = [f"-max_total_time={seconds}", "-timeout=10", "-rss_limit_mb=4096", "-max_len=4096"]
    targets = {"nested": nested, "dialects": dialects, "images": images, "zip": archive}
    atheris.Setup([sys.argv[0], *limits, str(corpus)], targets[target])
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
