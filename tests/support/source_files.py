"""Small source files for the tests of convert, prepare and tokenize, and plain ways to read the results."""

import io
import json
import pickle
import subprocess
import sys
import tarfile
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import soundfile
from PIL import Image

COMMAND = [sys.executable, "-m", "energon_chatml"]


def run_command(*arguments, **options):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=120, **options
    )


def image_bytes(seed, image_format="JPEG", size=(32, 24)):
    pixels = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), image_format)
    return file.getvalue()


def audio_bytes(seed, audio_format="WAV"):
    samples = np.random.default_rng(seed).uniform(-0.5, 0.5, 4000)
    soundfile.write(file := io.BytesIO(), samples, 8000, format=audio_format)
    return file.getvalue()


def write_video(
    path, pictures, *, rate=10, codec="libx264", options=None, rotation=0, times=None, muxing=None
):
    """`pictures` are uint8 [H, W, 3], shown at `times` in frame periods."""
    with av.open(str(path), "w", options=muxing or {}) as container:
        stream = container.add_stream(codec, rate, options=options or {})
        if rotation:
            stream.set_display_rotation(rotation)
        for index, pixels in enumerate(pictures):
            if not index:
                stream.height, stream.width = pixels.shape[:2]
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts, frame.time_base = index if times is None else times[index], Fraction(1, rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def moving_pictures(count, seed=0):
    """A smooth texture that slides, so that every frame differs and codecs predict one from another."""
    coarse = np.random.default_rng(seed).integers(0, 256, (6, 40, 3), np.uint8)
    texture = np.asarray(Image.fromarray(coarse).resize((320, 48), Image.Resampling.BICUBIC))
    return [np.ascontiguousarray(np.roll(texture, index, axis=1)[:, :64]) for index in range(count)]


def chat(question="Hi", answer="Hello", **fields):
    return {
        "conversations": [{"from": "human", "value": question}, {"from": "gpt", "value": answer}],
        **fields,
    }


def write_jsonl(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def stored_samples(dataset, split="*"):
    """The samples in the order of their keys, read with the standard library alone."""
    samples = {}
    for path in Path(dataset).glob(f"{split}-*.tar"):
        with tarfile.open(path) as tar:
            for member in tar:
                key, part = member.name.split(".")
                decode = {"json": json.loads, "jpg": bytes, "wav": bytes}.get(part, pickle.loads)
                assert part not in samples.setdefault(key, {})
                samples[key][part] = decode(tar.extractfile(member).read())
    return [samples[key] for key in sorted(samples)]


def rejects_in(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def files_under(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in Path(folder).rglob("*") if p.is_file()}
