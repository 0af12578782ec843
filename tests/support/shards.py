"""Writing datasets the way other tools do, without our converter, and reading them through stock Energon."""

import io
import json
import pickle
import tarfile
from pathlib import Path

import numpy as np
import yaml
from PIL import Image

YAMLS = Path(__file__).resolve().parents[2] / "dataset_yamls"


def write_tar(path, samples, first_key=0):
    """Write samples, each a dict from part name to bytes, text, or JSON. Returns where each starts."""
    offsets = []
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as tar:
        for number, sample in enumerate(samples, first_key):
            offsets.append(tar.offset)
            for name, value in sample.items():
                data = (
                    value
                    if isinstance(value, bytes)
                    else (value if isinstance(value, str) else json.dumps(value)).encode()
                )
                member = tarfile.TarInfo(f"{number:06}.{name}")
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))
        return [*offsets, tar.offset]


def write_dataset(
    folder, samples, config="chatml", *, shard_size=1000, splits=("train", "val"), first_key=0, **settings
):
    """A dataset whose `splits` all hold every sample. `config` is a dict, or a name in dataset_yamls."""
    samples = list(samples)
    (folder / ".nv-meta").mkdir(parents=True)
    counts = {}
    for start in range(0, len(samples), shard_size):
        name = f"shard-{start // shard_size}.tar"
        offsets = write_tar(folder / name, samples[start : start + shard_size], first_key + start)
        np.array(offsets, np.uint64).tofile(folder / f"{name}.idx")
        counts[name] = len(offsets) - 1
    if isinstance(config, str):
        config = yaml.safe_load((YAMLS / f"{config}.yaml").read_text())
    split_parts = {split: list(counts) if split in splits else [] for split in ("train", "val", "test")}
    (folder / ".nv-meta/.info.json").write_text(
        json.dumps({"energon_version": "7.3.0", "shard_counts": counts})
    )
    (folder / ".nv-meta/split.yaml").write_text(yaml.safe_dump({"split_parts": split_parts, "exclude": []}))
    (folder / ".nv-meta/dataset.yaml").write_text(yaml.safe_dump({**config, **settings}))
    return folder


def write_blend(path, **weights):
    """A metadataset of the named datasets beside it."""
    splits = {
        split: {"blend": [{"path": name, "weight": weight} for name, weight in weights.items()]}
        for split in ("train", "val")
    }
    path.write_text(
        yaml.safe_dump({"__module__": "megatron.energon", "__class__": "MetadatasetV2", "splits": splits})
    )
    return path


def energon_config(sample_class, **field_map):
    return {
        "sample_type": {"__module__": "megatron.energon", "__class__": sample_class},
        "field_map": field_map,
    }


def load_samples(path, decoder="torchrgb", **settings):
    """Every sample of the val split, through stock Energon. `decoder` is a spec, or None."""
    from megatron import energon
    from megatron.energon.errors import reraise_exception

    encoder = energon.DefaultTaskEncoder()
    encoder.decoder = decoder and energon.SampleDecoder(image_decode=decoder)
    config = energon.WorkerConfig(rank=0, world_size=1, num_workers=0, global_error_handler=reraise_exception)
    dataset = energon.get_val_dataset(
        path, worker_config=config, batch_size=None, task_encoder=encoder, **settings
    )
    config.worker_activate(0)
    try:
        return list(dataset)
    finally:
        config.worker_deactivate()


def picture(width=64, height=48, seed=0):
    """Smooth, and different in each channel and corner."""
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 5, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def saved(image, image_format="JPEG", **options):
    file = io.BytesIO()
    image.save(file, image_format, **options)
    return file.getvalue()


def jpeg(width=64, height=48, seed=0):
    return saved(picture(width, height, seed), quality=90)


def opened(data):
    return Image.open(io.BytesIO(data)).convert("RGB")


def noise(seconds, rate=16000, channels=1, seed=0):
    return (
        np.random.default_rng(seed).uniform(-0.5, 0.5, (round(seconds * rate), channels)).astype(np.float32)
    )


def sound(samples, rate=16000, audio_format="WAV"):
    import soundfile

    file = io.BytesIO()
    soundfile.write(file, samples, rate, format=audio_format)
    return file.getvalue()


def messages(*texts):
    """User and assistant by turns."""
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def chat(*texts, images=(), videos=(), audios=(), **fields):
    parts = {"json": {"conversations": messages(*texts), **fields}}
    for name, media in (("jpgs", images), ("videos", videos), ("wavs", audios)):
        if media:
            parts[name] = pickle.dumps(list(media))
    return parts
